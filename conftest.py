pytest_plugins = ["te_conformance.plugin"]
