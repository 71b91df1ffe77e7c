"""Stands in for trtexec: it takes only what the version in TRT_VERSION takes, and runs engines with ONNX Runtime."""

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
    return dict(own.rsplit(":", 1) for own in FLAGS[flag].split(",")) if flag in FLAGS else {}


def shapes(flag):
    return {name: [int(size) for size in own.split("x")] for name, own in named(flag).items()}


def build():
    import onnx

    model = onnx.load(FLAGS["onnx"])
    constants = {own.name: onnx.numpy_helper.to_array(own) for own in model.graph.initializer}
    lacking = {"Det", "DynamicQuantizeLinear", "DynamicQuantizeLSTM"} | ({"Gelu", "Mish"} if VERSION < (10,) else set())
    lacking |= {op for op, since in (("HardSwish", (8, 5)), ("LayerNormalization", (8, 6))) if since > VERSION}
    for node in model.graph.node:
        if node.op_type in lacking or (node.op_type == "ReduceMean" and len(node.input) > 1 and VERSION < (10,)):
            end(f"No importer registered for op: {node.op_type}", "Failed to parse onnx file")
        if node.op_type.endswith("uantizeLinear"):
            zero = constants[node.input[2]]
            if zero.any() or zero.dtype != "int8":
                end("Assertion failed: shiftIsAllZeros(zeroPoint)", "Failed to parse onnx file")
            if VERSION < (11,) and "int8" not in FLAGS:
                end("Int8 precision has been set for a layer, but int8 is not configured in the builder")
    dynamic = {own.name for own in model.graph.input if not all(d.dim_value for d in own.type.tensor_type.shape.dim)}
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
    bounds, options = json.loads(record), ort.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = 1, "exportProfile" in FLAGS
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, feed = ort.InferenceSession(model, options), {}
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
    rows, warm_up = [], float(FLAGS.get("warmUp", 200))
    for _ in range(int(FLAGS.get("iterations", 10))):
        start = time.perf_counter()
        outputs = session.run(None, feed)
        ms = 1000 * (time.perf_counter() - start)
        rows.append({"startComputeMs": warm_up + len(rows) * ms, "computeMs": ms, "latencyMs": ms})
    if "exportTimes" in FLAGS:
        warming = [{"startComputeMs": 1, "computeMs": 1e4, "latencyMs": 1e4}] * 30 * (VERSION < (8, 5))
        Path(FLAGS["exportTimes"]).write_text(json.dumps(warming + rows))
    if "exportProfile" in FLAGS:
        times = {}
        for event in json.loads(Path(session.end_profiling()).read_text()):
            if event["name"].endswith("_kernel_time"):
                times.setdefault(event["name"], []).append(event["dur"] / 1000)
        lines = [
            f', {{ "name" : "{name}", "timeMs" : {sum(own)}, "averageMs" : {np.median(own)}, "percentage" : 0 }}'
            for name, own in times.items()
        ]
        Path(FLAGS["exportProfile"]).write_text("\n".join(["[", '  { "count" : 1 }', *lines, "]"]))
    if "exportOutput" in FLAGS and (VERSION < (11,) or "includeDataTransfers" in FLAGS):
        wrong = -1 if os.environ.get("TRT_FAULT") == "outputs" else 1
        parts = [
            f'{{ "name" : "{spec.name}"\n  , "dimensions" : "{"x".join(map(str, own.shape))}"\n'
            f'  , "values" : [ {", ".join(f"{wrong * x:g}" for x in own.flat)} ]\n  }}\n'
            for spec, own in reversed(list(zip(session.get_outputs(), outputs, strict=True)))
        ]
        Path(FLAGS["exportOutput"]).write_text(f"[\n  {', '.join(parts)}]\n")


print(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{BANNER}] # trtexec")
known = {flag for flags, (first, last) in SPANS.items() if first <= VERSION < last for flag in flags.split()}
if unknown := set(FLAGS) - known:
    end(*(f"Unknown option: --{flag}" for flag in unknown))
if "help" in FLAGS:
    sys.exit(0)
print("[01/01/2027-00:00:00] [I] Selected Device: Stand-in\n[01/01/2027-00:00:00] [I] Compute Capability: 8.7")
build() if "onnx" in FLAGS else infer()
end()
