"""The script that runs files in a real runtime. It imports neither nnjax nor JAX.

`python runner.py TARGET ARENA FILE...` reads FILE.in.npz, which has for each input its tensors of
all runs in one array, and writes the outputs to FILE.out.npz in the same way. It is a process of
its own because runtimes crash or exit on errors.
"""

import sys
from collections.abc import Callable, Sequence

import numpy as np

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def _litert(path: str, resolver: str) -> Run:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(path, experimental_op_resolver_type=OpResolverType[resolver])
    interpreter.allocate_tensors()
    starts, ends = interpreter.get_input_details(), interpreter.get_output_details()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for start, x in zip(starts, inputs, strict=True):
            interpreter.set_tensor(start["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(end["index"]) for end in ends]

    return run


def _tflm(path: str, arena: int) -> Run:
    import tflite
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    content = np.fromfile(path, np.uint8).tobytes()
    interpreter = Interpreter.from_bytes(content, arena_size=arena)
    outputs = tflite.Model.GetRootAs(content).Subgraphs(0).OutputsLength()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, x in enumerate(inputs):
            interpreter.set_input(x, index)
        interpreter.invoke()
        return [interpreter.get_output(index).copy() for index in range(outputs)]

    return run


def _onert(path: str) -> Run:
    # The package's own session refuses a quantised input.
    from onert.native.libnnfw_api_pybind import infer, prepare_config

    session = infer.nnfw_session(path, "cpu")
    session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
    session.prepare()

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, x in enumerate(inputs):
            session.set_input(index, x)
        session.run()
        return [session.get_output(index).copy() for index in range(session.output_size())]

    return run


def _load(target: str, path: str, arena: int) -> Run:
    if target == "tflm":
        return _tflm(path, arena)
    if target in ("onert", "onert_arm"):
        return _onert(path)
    return _litert(path, "BUILTIN_REF" if target == "litert_reference" else "AUTO")


def main(target: str, arena: str, *paths: str) -> None:
    for path in paths:
        run = _load(target, path, int(arena))
        runs = zip(*np.load(f"{path}.in.npz").values(), strict=True)
        results = [run([x.copy() for x in inputs]) for inputs in runs]
        np.savez(f"{path}.out.npz", *map(np.stack, zip(*results, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
