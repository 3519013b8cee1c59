"""Writes one step of the actor as an ONNX file."""

import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from reinforge.core.errors import ReinforgeError
from reinforge.core.extras import need
from reinforge.core.files import replace_bytes
from reinforge.spaces.leaves import Arrays
from reinforge.tools.deploy.float32 import KEEPS_FLOAT64
from reinforge.tools.deploy.pointers import GUARD
from reinforge.tools.deploy.step import OneStep
from reinforge.tools.deploy.trial import Trial

logger = logging.getLogger("reinforge")

_WITHOUT_WHERE = ("BOOL", "INT16", "UINT16", "UINT64")


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Translates `torch.where`. ONNX Runtime lacks it for booleans and several integers, which go through int64."""
    op = need("onnxscript", "onnx", "export").opset18
    dtype = if_true.dtype
    if dtype.name not in _WITHOUT_WHERE:
        return op.Where(condition, if_true, if_false)
    wide = type(dtype).INT64
    return op.Cast(op.Where(condition, op.Cast(if_true, to=wide), op.Cast(if_false, to=wide)), to=dtype)


def _translate(step: OneStep) -> Any:
    batch: Any
    if step.has_fixed_batch:
        batch = torch.export.Dim.STATIC
    else:
        batch = torch.export.Dim("batch")
    axes = []
    for name in step.example:
        items = [torch.export.Dim.DYNAMIC] * step.item_axes.get(name, 0)
        axes.append(dict(enumerate([batch, *items])))
    levels = {name: logging.getLogger(name).level for name in ("torch.onnx", "onnxscript", "onnx_ir")}
    try:
        with warnings.catch_warnings(action="ignore"):
            for name in levels:
                logging.getLogger(name).setLevel(logging.ERROR)
            program = torch.onnx.export(
                step.eval(),
                (list(step.example.values()),),
                input_names=list(step.example),
                output_names=step.output_names,
                dynamic_shapes=(axes,),
                custom_translation_table={torch.ops.aten.where.self: _where},
                verbose=False,
            )
    except Exception as error:
        raise ReinforgeError(f"the policy cannot be written as ONNX: {str(error.__cause__ or error)[:500]}") from error
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
    assert program is not None
    model = program.model_proto
    # The exporter stores each node's source line, which would leak this machine's paths.
    for node in model.graph.node:
        del node.metadata_props[:]
        if any(GUARD in name for name in node.input):
            # ONNX Runtime's error names the node.
            node.name = f"{GUARD}/{node.name}"
    model.metadata_props.add(key="reinforge", value=json.dumps(step.description()))
    return model


def _has_float64(model: Any) -> bool:
    graph = model.graph
    types = {value.type.tensor_type.elem_type for value in graph.value_info}
    types |= {constant.data_type for constant in graph.initializer}
    return need("onnx", "onnx", "export").TensorProto.DOUBLE in types


def write_onnx(step: OneStep, trial: Trial, file: Path) -> None:
    """Writes the file, if ONNX Runtime gets the trial's actions from it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = need("onnxruntime", "onnx", "export")
    need("onnxscript", "onnx", "export")
    model = _translate(step)
    if step.float32 and _has_float64(model):
        raise ReinforgeError(f"the policy cannot be written as ONNX with only float32: {KEEPS_FLOAT64}")
    content = bytes(model.SerializeToString())

    def run(feed: Arrays) -> Arrays:
        return dict(zip(step.output_names, session.run(step.output_names, feed), strict=True))

    try:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        verdict = trial.check(step, run)
    except ReinforgeError:
        raise
    except Exception as error:
        raise ReinforgeError(f"ONNX Runtime cannot run the exported policy: {error}") from None
    replace_bytes(file, content)
    logger.info(f"Wrote {file}. {verdict}")
