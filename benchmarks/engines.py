"""The engines behind one interface, all computing in f32.

Calling an entry of ENGINES imports that engine and no other, and returns its loader. So a process holds
only the engine that it measures, and can leave the import out of a timing.
"""

import sys
from collections.abc import Callable, Iterable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from cases import Array, Inputs

# In the graph's order. An engine may overwrite them on its next run.
Outputs = list[Array]
Model = Callable[[Inputs], Outputs]
# Takes a model file and a number of threads.
Loader = Callable[[Path, int], Model]

ARTIFACT_SUFFIX = ".schwann"


def import_schwann() -> Loader:
    import schwann

    def load(path: Path, threads: int) -> Model:
        if path.suffix == ARTIFACT_SUFFIX:
            model = schwann.load(path, threads=threads)
        else:
            model = schwann.compile(path, threads=threads)
        return lambda inputs: list(model.run(inputs).values())

    return load


def save_artifact(model: Path, artifact: Path, threads: int) -> None:
    import schwann

    schwann.compile(model, threads=threads).save(artifact)


def import_onnxruntime() -> Loader:
    import onnxruntime

    def load(path: Path, threads: int) -> Model:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.log_severity_level = 3  # errors only
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)

    return load


def import_openvino() -> Loader:
    # Without this module OpenVINO sends no usage reports.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    def load(path: Path, threads: int) -> Model:
        # Left alone, OpenVINO picks bf16 where the CPU has it.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda inputs: list(request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple())

    return load


# The keys are the engines' package names.
ENGINES: dict[str, Callable[[], Loader]] = {
    "schwann": import_schwann,
    "onnxruntime": import_onnxruntime,
    "openvino": import_openvino,
}


def load(engine: str, path: Path, threads: int) -> Model:
    return ENGINES[engine]()(path, threads)


def versions(engines: Iterable[str]) -> list[str]:
    """Names each engine with its version, or exits if one is missing."""
    try:
        return [f"{engine} {version(engine)}" for engine in engines]
    except PackageNotFoundError as missing:
        sys.exit(f"{missing.name} is not installed; benchmarks/run installs every engine in benchmarks/.venv")
