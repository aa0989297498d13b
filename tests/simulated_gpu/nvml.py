"""What NVML answers on the simulated card. A handle is a UUID."""

from types import SimpleNamespace

import pynvml

import fake_nvml
from simulated_gpu import cards

SLICE = f"MIG-{cards.uuid(99)}"


def install(patch, card):
    boards = [f"GPU-{cards.uuid(index)}" for index in range(card.count)]

    def by_uuid(uuid):
        if uuid not in boards + [SLICE] * card.mig:
            raise fake_nvml.error(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    answers = {
        "Count": card.count,
        "HandleByIndex": boards.__getitem__,
        "HandleByUUID": by_uuid,
        "UUID": lambda handle: handle,
        "PciInfo": lambda handle: SimpleNamespace(busId=f"0000:1{handle[-1]}:00.0"),
        "ComputeMode": pynvml.NVML_COMPUTEMODE_DEFAULT,
        "ComputeRunningProcesses": ["this process"],
    }
    if card.mig:
        answers |= {
            "MigMode": [1, 1],
            "MaxMigDeviceCount": 1,
            "MigDeviceHandleByIndex": SLICE,
            "DeviceHandleFromMigDeviceHandle": boards[0],
        }
    if real := card.readings:
        answers |= {
            "DriverVersion": real.driver,
            "Temperature": real.temperature_c,
            "PowerUsage": round(real.power_w * 1000),
            "EnforcedPowerLimit": real.power_limit_w * 1000,
            "PowerManagementDefaultLimit": real.power_limit_w * 1000,
            "ClockInfo": real.sm_clock_mhz,
            "MaxClockInfo": real.max_sm_clock_mhz,
            "CurrentClocksEventReasons": 0,
            "TotalEccErrors": 0,
        }
    fake_nvml.install(patch, **answers)
