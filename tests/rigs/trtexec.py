"""Stands in for trtexec: it takes only what the version in TRT_VERSION takes, and runs engines with ONNX Runtime."""

import copy
import json
import os
import sys
import time
from pathlib import Path

VERSION = tuple(map(int, os.environ["TRT_VERSION"].split(".")))
BANNER = ("{}{}{:02}" if VERSION < (10,) else "{}{:02}{:02}").format(*VERSION)
ALWAYS = "onnx saveEngine loadEngine shapes minShapes optShapes maxShapes timingCacheFile warmUp duration iterations"
ALWAYS += " exportTimes exportProfile exportOutput loadInputs help useSpinWait useCudaGraph noDataTransfers"
SPANS = {
    "workspace buildOnly explicitBatch": ((8,), (10,)),
    "memPoolSize": ((8, 5), (99,)),
    "skipInference builderOptimizationLevel": ((8, 6), (99,)),
    "fp16 int8 best calib": ((8,), (11,)),
    "stronglyTyped": ((10,), (99,)),
    "includeDataTransfers noCudaGraph noSpinWait": ((11,), (99,)),
    ALWAYS: ((8,), (99,)),
}
FLAGS = dict((word.removeprefix("--").split("=", 1) + [""])[:2] for word in sys.argv[1:])


def end(*errors):
    for error in errors:
        print(f"[01/01/2027-00:00:00] [E] {error}")
    print(f"&&&& {'FAILED' if errors else 'PASSED'} TensorRT.trtexec [TensorRT v{BANNER}] # trtexec")
    print("[01/01/2027-00:00:00] [I] [TRT] [MemUsageChange] Init cuBLAS/cuBLASLt: CPU +0, GPU +0")
    sys.exit(bool(errors))


def named(flag):
    return dict(pair.rsplit(":", 1) for pair in FLAGS[flag].split(",")) if flag in FLAGS else {}


def shapes(flag):
    return {name: [int(size) for size in shape.split("x")] for name, shape in named(flag).items()}


def narrow_scalars(model, constants):
    """Before 8.5, Clip's bounds and Pad's value must be float32, also on fp16 data. ONNX Runtime wants them alike."""
    import onnx

    nodes = []
    for node in model.graph.node:
        for index in {"Clip": (1, 2), "Pad": (2,)}.get(node.op_type, ()):
            if index < len(node.input) and node.input[index] in constants:
                if constants[node.input[index]].dtype == "float16":
                    end(f"The fp16 scalar of {node.op_type} would be read as float32", "Failed to parse onnx file")
                matched = f"{node.output[0]}.scalar{index}"
                nodes.append(onnx.helper.make_node("CastLike", [node.input[index], node.input[0]], [matched]))
                node.input[index] = matched
        nodes.append(copy.deepcopy(node))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.opset_import[0].version = 15  # For CastLike. Nothing in use here has changed since 13.


def written(output, sign):
    if output.dtype == "uint8" and VERSION < (10, 16):
        return map(chr, output.flat)
    return (f"{sign * float(x):g}" for x in output.flat)


def build():
    import onnx

    model = onnx.load(FLAGS["onnx"])
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    lacking = {"Det", "DynamicQuantizeLinear", "DynamicQuantizeLSTM"} | ({"Gelu", "Mish"} if VERSION < (10,) else set())
    lacking |= {op for op, since in (("HardSwish", (8, 5)), ("LayerNormalization", (8, 6))) if since > VERSION}
    for node in model.graph.node:
        if node.op_type in lacking or (node.op_type == "ReduceMean" and len(node.input) > 1 and VERSION < (10,)):
            end(f"No importer registered for op: {node.op_type}", "Failed to parse onnx file")
        if node.op_type.endswith("uantizeLinear"):
            if node.op_type == "DequantizeLinear" and node.input[0] in constants and VERSION < (10,):
                end(f"{node.input[0]}: invalid weights type of Int8", "Failed to parse onnx file")
            zero = constants[node.input[2]]
            if zero.any() or zero.dtype != "int8":
                end("Assertion failed: shiftIsAllZeros(zeroPoint)", "Failed to parse onnx file")
            if VERSION < (11,) and "int8" not in FLAGS:
                end("Int8 precision has been set for a layer, but int8 is not configured in the builder")
    if "stronglyTyped" in FLAGS and FLAGS.keys() & {"fp16", "int8"}:
        end("Invalid usage, setting a precision is not allowed in a strongly typed network")
    if VERSION < (8, 5):
        narrow_scalars(model, constants)
    if os.environ.get("TRT_FAULT") == "hang" and "saveEngine" in FLAGS:
        Path(os.environ["TRT_FOLDER"], "builder.pid").write_text(str(os.getpid()))
        time.sleep(60)
    dynamic = {spec.name for spec in model.graph.input if not all(d.dim_value for d in spec.type.tensor_type.shape.dim)}
    if set(shapes("optShapes")) - dynamic:
        end("Static model does not take explicit shapes")
    if os.environ.get("TRT_FAULT") == "memory":
        end("[TRT] 1: [defaultAllocator.cpp::allocate::20] Error Code 1: Cuda Runtime (out of memory)")
    if "saveEngine" in FLAGS:
        record = json.dumps({"min": shapes("minShapes"), "max": shapes("maxShapes")})
        Path(FLAGS["saveEngine"]).write_bytes(record.encode() + b"\n" + model.SerializeToString())
    if "timingCacheFile" in FLAGS:
        with Path(FLAGS["timingCacheFile"]).open("a") as file:
            file.write("build\n")


def infer():
    import numpy as np
    import onnxruntime as ort

    record, model = Path(FLAGS["loadEngine"]).read_bytes().split(b"\n", 1)
    bounds = json.loads(record)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling = "exportProfile" in FLAGS
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model, options)
    feed = {}
    for spec in session.get_inputs():
        shape = shapes("shapes").get(spec.name, spec.shape)
        if (
            spec.name in bounds["min"]
            and (np.less(shape, bounds["min"][spec.name]) | np.greater(shape, bounds["max"][spec.name])).any()
        ):
            end("Supplied binding dimension exceeds the profile")
        dtype = np.dtype(spec.type[7:-1].replace("float16", "half").replace("float", "float32"))
        stored = np.int32 if dtype == np.int64 and VERSION < (10,) else dtype
        feed[spec.name] = np.fromfile(named("loadInputs")[spec.name], stored).reshape(shape).astype(dtype)
    rows = []
    warm_up = float(FLAGS.get("warmUp", 200))
    for _ in range(int(FLAGS.get("iterations", 10))):
        start = time.perf_counter()
        outputs = session.run(None, feed)
        ms = 1000 * (time.perf_counter() - start)
        rows.append({"startComputeMs": warm_up + len(rows) * ms, "computeMs": ms, "latencyMs": ms})
    if "exportTimes" in FLAGS:
        warming = [{"startComputeMs": 1, "computeMs": 1e4, "latencyMs": 1e4}] * 30 if VERSION < (8, 5) else []
        Path(FLAGS["exportTimes"]).write_text(json.dumps(warming + rows))
    if "exportProfile" in FLAGS:
        times = {}
        for event in json.loads(Path(session.end_profiling()).read_text()):
            if event["name"].endswith("_kernel_time"):
                times.setdefault(event["name"], []).append(event["dur"] / 1000)
        lines = [
            f', {{ "name" : "{name}", "timeMs" : {sum(runs)}, "averageMs" : {np.median(runs)}, "percentage" : 0 }}'
            for name, runs in times.items()
        ]
        Path(FLAGS["exportProfile"]).write_text("\n".join(["[", '  { "count" : 1 }', *lines, "]"]))
    if "exportOutput" in FLAGS and (VERSION < (11,) or "includeDataTransfers" in FLAGS):
        wrong = -1 if os.environ.get("TRT_FAULT") == "outputs" else 1
        parts = [
            f'{{ "name" : "{spec.name}"\n  , "dimensions" : "{"x".join(map(str, output.shape))}"\n'
            f'  , "values" : [ {", ".join(written(output, wrong))} ]\n  }}\n'
            for spec, output in reversed(list(zip(session.get_outputs(), outputs, strict=True)))
        ]
        Path(FLAGS["exportOutput"]).write_bytes(f"[\n  {', '.join(parts)}]\n".encode("latin-1"))


print(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{BANNER}] # trtexec")
known = {flag for flags, (first, last) in SPANS.items() if first <= VERSION < last for flag in flags.split()}
if unknown := set(FLAGS) - known:
    end(*(f"Unknown option: --{flag}" for flag in unknown))
if "help" in FLAGS:
    sys.exit(0)
print("[01/01/2027-00:00:00] [I] Selected Device: Stand-in\n[01/01/2027-00:00:00] [I] Compute Capability: 8.7")
build() if "onnx" in FLAGS else infer()
end()
