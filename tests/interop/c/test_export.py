"""The generated files: their names, their errors, and what they may replace."""

import dataclasses
import re

import numpy as np
import pytest

import nnjax
from nnjax import NnjaxError, nn
from nnjax.interop.c import boards, library
from nnjax.interop.c.export import to_c
from nnjax.interop.c.harness import harness_files, model_files
from nnjax.nn.task import Task
from tests.interop.c.toolchains import needs
from tests.interop.tflite.random_networks import filled
from tests.support import files_of_at_most

HOSTILE = ["int", "2nd", "a*", "??", "back\\", 'quo"te', "größe", "模型", "new\nline", "%s{}$"]


@pytest.fixture(scope="module")
def model():
    return filled(nn.Sequential(nn.Standardize(), nn.Activation("softmax")), (3,))


@needs("host")
def test_no_name_breaks_the_c(model):
    def is_allowed(name):
        try:
            filled(nn.Sequential(nn.PReLU(name=name)), (3,))
        except NnjaxError:
            return False
        return True

    # `broadcast` and `terms` make the names of a kernel's types, and `a*` ends a comment.
    names = ["broadcast", "terms", *filter(is_allowed, HOSTILE)]
    layers = [nn.Sequential(nn.PReLU(name=name), name=name) for name in names]
    texts = (*HOSTILE, "*/", "??/")
    named = dataclasses.replace(
        filled(nn.Sequential(*layers), (len(texts),)), task=Task(columns=texts, classes=texts)
    )
    generated = [
        to_c(named, "named"),
        *(to_c(model, name) for name in [*HOSTILE[:7], "x", "softmax"]),
    ]
    assert all(own.source.isascii() and own.header.isascii() for own in generated)
    files = harness_files(generated)
    files["main.c"] = (
        "#include <string.h>\n"
        + files["main.c"].replace("int main(void)", "int serve(void)")
        + "int main(void) {\n  for (int i = 0; i < NAMED_CLASS_COUNT; i++) {\n"
        "    board_write(named_class_names[i], strlen(named_class_names[i]) + 1);\n  }\n}\n"
    )
    printed = boards.run(files, "host", flags=[*boards.WARNINGS, "-O0"]).output
    assert printed.decode().split("\0")[:-1] == list(texts)


def test_a_kernel_gives_way_to_a_public_name(model, monkeypatch):
    kernels = dict(library._definitions())
    text = kernels["div_float32"].text.replace("COMBINE", "m_input(); COMBINE")
    kernels["div_float32"] = kernels["div_float32"]._replace(text=text)
    kernels["m_input"] = library.Definition("static void m_input(void) {}", ("m_input",), ())
    monkeypatch.setattr(
        library, "find", lambda name, find=library.find: kernels.get(name) or find(name)
    )
    source = to_c(model, "m").source
    assert re.findall(r"m_input_?\(", source) == ["m_input_(", "m_input_(", "m_input("]


@needs("host")
def test_a_core_with_a_short_int_is_refused(model):
    files, as_on_avr = model_files(to_c(model, "m")), ["-U__INT_MAX__", "-D__INT_MAX__=32767"]
    with pytest.raises(NnjaxError, match="needs a 32-bit core"):
        boards.run(files, "host", flags=as_on_avr)


def test_only_the_kernels_in_use_are_included(model):
    functions = re.findall(r"^NNJAX_KERNEL \w+ (\w+)", to_c(model, "m").source, re.MULTILINE)
    assert functions == ["sub_float32", "div_float32", "softmax_float32"]


@needs("host")
@pytest.mark.slow
def test_a_bad_length_or_token_is_an_error_that_leaves_the_state():
    tokens = np.zeros((1, 4), np.int32)
    network = nn.Sequential(
        nn.Embedding(5, 2), nn.PositionalEncoding(), nn.Attention(causal=True, window=2)
    )
    whole = nnjax.Model.create(network, tokens)
    padded = dataclasses.replace(whole, task=Task(lengths="lengths"))
    generated = to_c(padded, "padded"), to_c(nnjax.streaming(whole)[0], "stream")
    main = """
    #include <string.h>
    #include "board.h"
    #include "a/padded.h"
    #include "b/stream.h"
    static padded_arena_t arena;
    static stream_arena_t stream, control;
    static float y[PADDED_OUTPUT_SIZE], z[PADDED_OUTPUT_SIZE];
    static void note(int status) { board_print_number(status); }
    int main(void) {
      const int32_t tokens[] = {4, 1, 5, -1}, lengths[] = {INT32_MIN, -1, 0, 2, 3, 5};
      for (int i = 0; i < 6; i++) note(padded_run(&arena, tokens, lengths[i], y));
      stream_reset(&stream);
      stream_reset(&control);
      for (int i = 0; i < 4; i++) note(stream_run(&stream, tokens + i, y));
      stream_run(&stream, tokens, y);
      for (int i = 0; i < 3; i++) stream_run(&control, tokens + i % 2, z);
      return memcmp(y, z, STREAM_OUTPUT_SIZE * sizeof *y) != 0;
    }
    """
    files = model_files(generated[0], "a/") | model_files(generated[1], "b/") | {"main.c": main}
    printed = boards.run(files, "host", flags=[*boards.SANITIZERS, "-O0"]).printed
    assert re.findall(r"\d", printed) == list("110021" + "0022")
    assert "PADDED_BAD_LENGTH 1" in generated[0].header
    assert "STREAM_BAD_INDEX 2" in generated[1].header


@pytest.mark.parametrize("existing", ["m.c", "m.h"])
def test_nobody_elses_file_is_replaced(existing, model, tmp_path):
    (tmp_path / existing).write_text("/* mine */")
    with pytest.raises(NnjaxError, match=f"{existing} exists"):
        nnjax.export(model, tmp_path / "m.c")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {existing: "/* mine */"}


def test_the_two_kinds_of_header_do_not_replace_each_other(model, tmp_path):
    nnjax.export(model, tmp_path / "a.h")
    with pytest.raises(NnjaxError, match=r"a\.h exists"):
        nnjax.export(model, tmp_path / "a.c")
    for _ in range(2):
        nnjax.export(model, tmp_path / "b.c")
    with pytest.raises(NnjaxError, match=r"b\.h exists"):
        nnjax.files.require_replaceable(tmp_path / "b.h")


def test_a_full_disk_leaves_both_files_as_they_were(model, tmp_path):
    nnjax.export(filled(nn.Activation("relu"), (2,)), tmp_path / "m.c")
    before, new = {path: path.read_bytes() for path in tmp_path.iterdir()}, to_c(model, "m")
    assert len(new.header) < len(new.source) - 1
    with files_of_at_most(len(new.source) - 1), pytest.raises(NnjaxError, match="cannot write"):
        nnjax.export(model, tmp_path / "m.c")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_header_may_not_hide_the_c_librarys(model, tmp_path):
    with pytest.raises(NnjaxError, match=r"hide the C library's math\.h"):
        nnjax.export(model, tmp_path / "math.c")
