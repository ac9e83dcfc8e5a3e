"""A Cortex-M4 learns a new speaker from raw audio: five clips of each digit, each heard once.

Run it on the Free Spoken Digit Dataset, with make, arm-none-eabi-gcc and qemu-system-arm:
python new_speaker.py RECORDINGS [SPEAKER ...]. Each speaker in turn is left out of training. The
board learns from takes 0 to 4, and is scored on takes 5 to 14, before and after.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
import soundfile

import nnjax
from nnjax import nn

RATE = 8000  # clips are cut to one second
IN_FLASH = "vectors", "text", "ARM.exidx", "rodata", "data"
LEARN = ["--learn", "last 2", "--optimizer", "sgd", "--learning-rate", "0.01"]


class Clips(NamedTuple):
    sound: np.ndarray  # int16
    digit: np.ndarray
    samples: np.ndarray
    speaker: np.ndarray
    take: np.ndarray

    def where(self, rows):
        return Clips(*(array[rows] for array in self))


def read_clips(folder):
    """Takes 0 to 14, in the order in which someone would say them: 0 to 9, again and again."""
    rows = []
    for path in Path(folder).glob("*.wav"):
        digit, speaker, take = path.stem.split("_")
        if int(take) < 15:
            sound = soundfile.read(path, RATE, dtype="int16")[0]
            padded = np.pad(sound, (0, RATE - len(sound)))
            rows.append((padded, int(digit), len(sound), speaker, int(take)))
    clips = Clips(*map(np.array, zip(*rows, strict=True)))
    return clips.where(np.lexsort((clips.digit, clips.take, clips.speaker)))


def train(clips, epochs):
    """An int8 model that takes the microphone's int16 samples."""
    network = nn.Sequential(
        nn.LogMel(RATE),
        nn.Standardize(),
        *(nn.Conv(32, 5, dilation=gap, padding="same", activation="relu") for gap in (1, 2, 4)),
        nn.MeanOverTime(),
        nn.FullyConnected(10, name="head"),
    )
    sound, steps = clips.sound / np.float32(32768), epochs * -(-len(clips.digit) // 32)
    model = nnjax.fit(
        nnjax.Model.create(network, sound[:1]),
        (sound, clips.digit, clips.samples),
        loss="cross_entropy",
        optimizer=optax.adam(optax.cosine_decay_schedule(3e-3, steps)),
        epochs=epochs,
    ).model
    options = {"calibration": sound, "mask": clips.samples, "target": "tflm", "io": "integer"}
    return nnjax.quantize(model, "int8", **options)


def on_board(model, taught, scored, folder):
    """Build and run the firmware. Return its figures, and the model that it has learnt."""

    def run(*command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, cwd=folder, check=False, **options)
        if result.returncode:
            sys.exit(result.stdout)
        return result.stdout

    def records(clips, is_taught):
        for sound, digit, samples, *_ in zip(*clips, strict=True):
            yield np.int32([is_taught, digit, samples]).tobytes() + sound[:samples].tobytes()

    nnjax.export(model, folder / "digits.safetensors")
    export = [sys.executable, "-m", "nnjax", "export", "digits.safetensors", "digits.c"]
    np.savez(folder / "clips.npz", sound=taught.sound[:10], samples=taught.samples[:10])
    verify_on = ["--calibration", "clips.npz", "--inputs", "sound", "--lengths", "samples"]
    run(*export, *LEARN, *verify_on, "--board", "cortex-m4", "--firmware")
    shutil.copy(Path(__file__).with_suffix(".c"), folder / "main.c")
    clips = [*records(scored, False), *records(taught, True), *records(scored, False)]
    (folder / "input.bin").write_bytes(b"".join(clips))
    figures = {name: int(n) for name, n in re.findall(r"(?m)^(\w+) (\d+)$", run("make", "run"))}
    table = run("arm-none-eabi-size", "-A", "firmware.elf")
    size = {name: int(n) for name, n in re.findall(r"(?m)^\.(\S+) +(\d+)", table)}
    result = {
        "before": figures["before"] / len(scored.digit),
        "after": figures["after"] / len(scored.digit),
        "ram": size["data"] + size["bss"] + figures["stack"],
        "flash": sum(size.get(name, 0) for name in IN_FLASH),
        "instructions": figures["instructions"],
    }
    return result, nnjax.load_weights(model, folder / "output.bin")


def personalise(clips, speaker, epochs=30, last_take=14):
    own = clips.where(clips.speaker == speaker)
    taught, scored = own.where(own.take < 5), own.where((own.take >= 5) & (own.take <= last_take))
    model = train(clips.where(clips.speaker != speaker), epochs)
    with tempfile.TemporaryDirectory() as folder:
        result, learnt = on_board(model, taught, scored, Path(folder))
    guesses = np.asarray(learnt(scored.sound, mask=scored.samples)).argmax(-1)
    return result | {"in_python": float((guesses == scored.digit).mean())}


def main(folder, *speakers):
    clips, results = read_clips(folder), []
    print("| Speaker | Before | After | In Python | RAM | Flash | Instructions in a step |")
    print("|---|---|---|---|---|---|---|")
    for speaker in speakers or np.unique(clips.speaker):
        results.append(personalise(clips, speaker))
        scores = (f"{results[-1][name]:.0%}" for name in ("before", "after", "in_python"))
        costs = (f"{results[-1][name]:,}" for name in ("ram", "flash", "instructions"))
        print(f"| {' | '.join([speaker, *scores, *costs])} |", flush=True)
    before, after = (np.mean([own[name] for own in results]) for name in ("before", "after"))
    print(f"| Mean | {before:.1%} | {after:.1%} | | | | |")


if __name__ == "__main__":
    main(*sys.argv[1:])
