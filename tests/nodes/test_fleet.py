"""`te-conformance fleet`, on made-up reports."""

import json

import pytest

import generated_reports
from generated_reports import check, write
from te_conformance.cli import main


def fleet(capsys, *args):
    status = main(["fleet", *map(str, args)])
    return status, "".join(capsys.readouterr())


def test_exactly_the_planted_ones_are_named(tmp_path, capsys):
    planted = generated_reports.fleet(tmp_path, nodes=40)
    status, output = fleet(capsys, tmp_path, "--json", "--expect", tmp_path / "hosts")
    assert status == 1
    assert {(f["kind"], f["node"], f["gpu"]) for f in json.loads(output)["findings"]} == planted


def test_only_the_newest_report_of_a_gpu_counts(tmp_path, capsys):
    write(tmp_path / "job1", [check("test_a", "failed")], "failed", started="2020-01-01T00:00:00Z")
    write(tmp_path / "job2", [check("test_a")])
    assert fleet(capsys, tmp_path) == (0, "0 finding(s) among 1 device(s) on 1 node(s)\n")


def test_a_run_that_never_started_is_named(tmp_path, capsys):
    (tmp_path / "node1/gpu0").mkdir(parents=True)
    (tmp_path / "node1/gpu0/output.log").write_text("ERROR: TE does not import\nadvice\n")
    status, output = fleet(capsys, tmp_path)
    assert (status, "incomplete  node1  gpu0  ERROR: TE does not import" in output) == (1, True)


def test_names_stay_text_on_the_page(tmp_path, capsys):
    write(tmp_path / "a", [], "incomplete", host="<script>x</script>")
    fleet(capsys, tmp_path, "--html", tmp_path / "fleet.html")
    assert "&lt;script&gt;x" in (tmp_path / "fleet.html").read_text()


@pytest.mark.parametrize(
    ("hosts", "status", "message"),
    [
        ("\ufeff# rack 1\r\nNODE.example.org slots=8\r\n\r\n", 0, "0 finding"),
        ("node\nother\n", 1, "missing  other"),
        ("node[01-04]", 2, "scontrol show hostnames"),
        ("", 2, "names no host"),
    ],
)
def test_host_files(tmp_path, capsys, hosts, status, message):
    write(tmp_path / "a", [check("test_a")])
    (tmp_path / "hosts").write_bytes(hosts.encode())
    got, output = fleet(capsys, tmp_path, "--expect", tmp_path / "hosts")
    assert (got, message in output) == (status, True)


def test_an_empty_folder_is_not_a_healthy_fleet(tmp_path, capsys):
    assert fleet(capsys, tmp_path)[0] == 2
