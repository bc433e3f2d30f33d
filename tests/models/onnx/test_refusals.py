import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import harness
from harness.models.onnx import runtime as onnx_runtime
from harness.training.cache import state_hash
from tests.models.onnx.support import graph, images, loaded, matrix, write
from tests.support import write_known

LINEAR = "(float[N,72] x) => (float[N,5] y) { y = MatMul(x, w) }"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
WHOLE = graph(LINEAR, w=matrix()).SerializeToString()


def refused(words, path="net.onnx"):
    with pytest.raises(harness.InputError, match=f"Cannot use {path}: .*{words}"):
        loaded(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not an ONNX model"),
        (b"<html>Sign in</html>", "not an ONNX model"),
        (WHOLE[:700], "cut short"),
        (WHOLE.replace(b"MatMul", b"Mat\xfful"), "not an ONNX model"),
        (graph(LINEAR.replace("72", "4"), 99, w=matrix(4)).SerializeToString(), "Opset 99"),
        (POINTER, "git lfs pull"),
    ],
    ids=["empty", "page", "truncated", "damaged", "too new", "pointer"],
)
def test_the_command_refuses_what_is_no_model(content, words, cli):
    write_known()
    Path("net.onnx").write_bytes(content)
    cli("evaluate --models net.onnx --dataset known.npz").refused("net.onnx", words)


def test_a_huge_file_is_not_read():
    Path("net.onnx").touch()
    os.truncate("net.onnx", 5 * 2**30)
    refused("5.0 GiB")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("(float[N,72] x) => (float[] y) { y = mine.Magic(x) }", "custom operator 'mine.Magic'"),
        ("(float[N,72] x, float[N,72] m) => (float[] y) { y = Mul(x, m) }", "2 inputs .'x', 'm'"),
        ("(int64[N,72] x) => (int64[] y) { y = Neg(x) }", "the type int64"),
        ("(float[N,7] x) => (float[] y) { y = Neg(x) }", r"\?×7, which holds no"),
        ("(float[N,3,9,4,6] x) => (float[] y) { y = Neg(x) }", "holds no grey or colour image"),
        ("(float[N,1,4,6] x) => (float[] y) { y = Flatten(x) }", "--channels 1"),
        ("(float[N,3,4,6] x) => (float[] y) { y = Neg(x) }", "segmentation, and this run is not"),
        ("(float[N,72] x) => (float[] y) { y = MatMul(x, nothing) }", "refuses it.*nothing"),
        ("(float[N,3,H,W] x) => (float[] y) { f = Flatten(x) y = MatMul(f, w) }", "--image-size"),
        ("(float[1,3,99999,99999] x) => (float[] y) { y = Flatten(x) }", "too large"),
        ("(float[9999999,72] x) => (float[] y) { y = Neg(x) }", "too large"),
        ("(float[N,72] x) => (float[] y) { c = ConstantOfShape(s) y = Add(x, c) }", "too large"),
        ("(float[N,72] x) => (float[] y) { t = Mul(r, r) y = Expand(x, t) }", "too large"),
    ],
)
def test_an_unsupported_graph_is_refused_with_its_cause(text, words, capfd):
    write(text, w=matrix(99), s=[10**6, 10**6, 72], r=[1000, 1000, 1])
    refused(words)
    assert capfd.readouterr() == ("", "")


def test_a_tiny_file_with_a_giant_weight():
    model = graph(LINEAR, w=matrix())
    model.graph.initializer[0].dims[:] = [10**6, 10**6]
    onnx.save(model, "net.onnx")
    refused("1000000×1000000")


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(onnx_runtime, "MAX_PASS_SECONDS", 0.1)
    body = "b (int64 i, bool c, float[N,72] v) => (bool d, float[N,72] u) {d=Identity(c) u=Neg(v)}"
    text = f"(float[N,72] x) => (float[] y) {{ y = Loop<body = {body}>(n, go, x) }}"
    write(text, n=2**62, go=True)
    refused("one pass took more than")


def write_external(location, where="weight", **entries):
    """Write a model into model/, whose one weight lies in `location`."""
    branch = "b () => (float[72,5] v) { v = Constant<value = float[1] {0}>() }"
    steps = {
        "weight": "",
        "attribute": "w = Constant<value = float[1] {0}>()",
        "subgraph": f"w = If<then_branch = {branch}, else_branch = {branch}>(go)",
    }
    weights = {"w": matrix()} if where == "weight" else {"go": True}
    model = graph(LINEAR.replace("y = ", f"{steps[where]} y = "), **weights)
    if where == "weight":
        tensors = model.graph.initializer
    else:
        attributes = model.graph.node[0].attribute
        tensors = [a.t if where == "attribute" else a.g.node[0].attribute[0].t for a in attributes]
    for tensor in tensors:
        tensor.CopyFrom(onnx.TensorProto(name="w", dims=[72, 5], data_type=1, data_location=1))
        for key, value in {"location": location, **entries}.items():
            tensor.external_data.add(key=key, value=str(value))
    Path("model").mkdir(exist_ok=True)
    Path("model/net.onnx").write_bytes(model.SerializeToString())


@pytest.mark.parametrize("where", ["weight", "attribute", "subgraph"])
def test_external_data_is_read_and_is_part_of_the_identity(where):
    write_external("data", where, offset=8, length=1440)
    hashes = []
    for weight in (matrix(), -matrix(), matrix()):
        Path("model/data").write_bytes(bytes(8) + weight.tobytes() + bytes(8))
        model = loaded("model/net.onnx")
        torch.testing.assert_close(model(images()), images().flatten(1) @ torch.tensor(weight))
        hashes.append(state_hash(model.state_dict()))
    assert hashes[0] == hashes[2] != hashes[1]


@pytest.mark.parametrize("where", ["weight", "attribute", "subgraph"])
@pytest.mark.parametrize("location", ["../outside", "{}/outside", "link", "up/outside"])
def test_external_data_stays_in_the_folder(location, where):
    Path("outside").write_bytes(matrix().tobytes())
    write_external(location.format(Path.cwd()), where)
    Path("model/link").symlink_to("../outside")
    Path("model/up").symlink_to("..")
    refused("points outside its folder", "model/net.onnx")


@pytest.mark.parametrize(
    ("content", "entries", "words"),
    [
        (None, {}, "'data' is missing"),
        (bytes(9), {"length": 1440}, "cut short"),
        (POINTER, {"length": 1440}, "git lfs pull"),
        (bytes(1440), {"offset": -1}, "malformed"),
        (np.zeros(9).tobytes(), {}, "ONNX Runtime refuses it"),
    ],
    ids=["missing", "short", "pointer", "offset", "no length"],
)
def test_broken_external_data(content, entries, words):
    write_external("data", **entries)
    if content:
        Path("model/data").write_bytes(content)
    refused(words, "model/net.onnx")
