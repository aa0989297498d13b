"""NVML as a card would answer. Whatever is not given is not supported."""

import pynvml


def install(patch, **answers):
    """Each answer is a value, an NVML error code wrapped by `error`, or a function."""

    def answering(answer):
        def query(*args):
            if isinstance(answer, pynvml.NVMLError):
                raise answer
            return answer(*args) if callable(answer) else answer

        return query

    unsupported = error(pynvml.NVML_ERROR_NOT_SUPPORTED)
    for name in dir(pynvml):
        if name.startswith(("nvmlDeviceGet", "nvmlSystemGet")):
            short = name.removeprefix("nvmlDeviceGet").removeprefix("nvmlSystemGet")
            patch.setattr(pynvml, name, answering(answers.pop(short, unsupported)))
    patch.setattr(pynvml, "nvmlInit", answering(answers.pop("Init", None)))
    assert not answers, f"NVML has no {list(answers)}"


def error(code):
    return pynvml.NVMLError(code)
