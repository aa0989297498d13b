"""Answers NVML's queries from what `nvidia-smi -q` or `-q -x` printed on a real node."""

import re
from types import SimpleNamespace
from xml.etree import ElementTree

import pynvml

import fake_nvml

# For each fact, its path in the text and in the XML.
PATHS = {
    "name": ("Product Name", "product_name"),
    "uuid": ("GPU UUID", "uuid"),
    "bus": ("PCI/Bus Id", "pci/pci_bus_id"),
    "mig": ("MIG Mode/Current", "mig_mode/current_mig"),
    "action": ("GPU Recovery Action", "gpu_recovery_action"),
    "pending": ("Remapped Rows/Pending", "remapped_rows/remapped_row_pending"),
    "failure": ("Remapped Rows/Remapping Failure Occurred", "remapped_rows/remapped_row_failure"),
    "ecc": ("ECC Errors/Volatile/DRAM Uncorrectable", "ecc_errors/volatile/dram_uncorrectable"),
    "lanes": ("PCI/GPU Link Info/Link Width/Current", "pci/*/link_widths/current_link_width"),
    "max lanes": ("PCI/GPU Link Info/Link Width/Max", "pci/*/link_widths/max_link_width"),
    "clock": ("Clocks/SM", "clocks/sm_clock"),
    "max clock": ("Max Clocks/SM", "max_clocks/sm_clock"),
    "limit": ("GPU Power Readings/Current Power Limit", "gpu_power_readings/current_power_limit"),
}
EVENTS = {
    0x01: "idle",
    0x04: "sw_power_cap",
    0x08: "hw_slowdown",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake_slowdown",
}


def read(path):
    """For each GPU, the facts of `PATHS`, its events, its slices and its processes."""
    text = path.read_text()
    if path.suffix == ".xml":
        return [_from_xml(gpu) for gpu in ElementTree.fromstring(text).findall("gpu")]
    return [_from_text(part) for part in re.split(r"\nGPU 0000.*\n", text)[1:]]


def _from_xml(gpu):
    return {fact: gpu.findtext(path) for fact, (_, path) in PATHS.items()} | {
        "active": [e.tag for e in gpu.iter() if e.text == "Active"],
        "slices": [_instance(part) for part in gpu.iter("mig_device")],
        "processes": [
            [_instance(process), *map(process.findtext, ("pid", "type", "used_memory"))]
            for process in gpu.iter("process_info")
        ],
    }


def _instance(element):
    return f"{element.findtext('gpu_instance_id')}-{element.findtext('compute_instance_id')}"


def _from_text(text):
    values, above = [], []
    for line in filter(str.strip, text.splitlines()):
        label, _, value = line.partition(" : ")
        above[(len(label) - len(label.lstrip())) // 4 - 1 :] = [label.strip()]
        values.append(("/".join(above), value.strip()))

    def every(path):
        return [value for key, value in values if key == path]

    def instances(path, word):
        ids = (every(f"{path}/{kind} {word} ID") for kind in ("GPU", "Compute"))
        return [*map("-".join, zip(*ids, strict=True))]

    parts = (every(f"Processes/Process ID{part}") for part in ("", "/Type", "/Used GPU Memory"))
    return {fact: dict(values).get(path) for fact, (path, _) in PATHS.items()} | {
        "active": [key.lower().replace(" ", "_") for key, value in values if value == "Active"],
        "slices": instances("MIG Device", "Instance"),
        "processes": list(zip(instances("Processes", "instance"), *parts, strict=True)),
    }


def install(patch, gpus):
    """A handle is a UUID. That of a slice is its board's, as MIG-, with the instance added."""
    boards = {gpu["uuid"]: gpu for gpu in gpus}
    slices = {f"MIG{u[3:]}-{i}": (u, i) for u, gpu in boards.items() for i in gpu["slices"]}

    def known(value, error=pynvml.NVML_ERROR_NOT_SUPPORTED):
        if value in (None, "N/A"):
            raise fake_nvml.error(error)
        return value

    def number(fact, factor=1):
        return lambda handle, *_: int(re.match(r"\d+", known(boards[handle][fact]))[0]) * factor

    def says(handle, fact, word):
        return int(known(boards[handle][fact]) == word)

    def processes(letter, handle):
        board, instance = slices.get(handle, (handle, None))
        return [
            SimpleNamespace(pid=int(pid), usedGpuMemory=int(memory.split()[0]) * 2**20)
            for on, pid, kind, memory in boards[board]["processes"]
            if letter in kind and instance in (None, on)
        ]

    def action(handle, fields):
        value = SimpleNamespace(uiVal=1 - says(handle, "action", "None"))
        return [SimpleNamespace(nvmlReturn=0, value=value)]

    def events(handle):
        active = boards[handle]["active"]
        return sum(bit for bit, name in EVENTS.items() if any(a.endswith(name) for a in active))

    fake_nvml.install(
        patch,
        Count=len(boards),
        HandleByIndex=[*boards].__getitem__,
        HandleByUUID=lambda uuid: known(uuid if uuid in boards | slices else None),
        UUID=lambda handle: handle,
        Name=lambda handle: boards[handle]["name"],
        PciInfo=lambda handle: SimpleNamespace(busId=boards[handle]["bus"]),
        MigMode=lambda handle: [says(handle, "mig", "Enabled")] * 2,
        MaxMigDeviceCount=lambda handle: len(boards[handle]["slices"]),
        MigDeviceHandleByIndex=lambda h, index: f"MIG{h[3:]}-{boards[h]['slices'][index]}",
        DeviceHandleFromMigDeviceHandle=lambda handle: slices[handle][0],
        ComputeRunningProcesses=lambda handle: processes("C", handle),
        GraphicsRunningProcesses=lambda handle: processes("G", handle),
        RemappedRows=lambda h: (0, 0, says(h, "pending", "Yes"), says(h, "failure", "Yes")),
        TotalEccErrors=number("ecc"),
        FieldValues=action,
        CurrentClocksEventReasons=events,
        ClockInfo=number("clock"),
        MaxClockInfo=number("max clock"),
        EnforcedPowerLimit=number("limit", 1000),
        CurrPcieLinkWidth=number("lanes"),
        MaxPcieLinkWidth=number("max lanes"),
    )
