"""Expands operators that have no definition here into the function bodies that the ONNX specification gives them."""

from typing import Any, TypeAlias

import onnx
import onnx.inliner
from onnx import FunctionProto, GraphProto, NodeProto, TypeProto, helper
from onnx.defs import OpSchema

from tilework.core.dtypes import DType
from tilework.core.errors import ModelError
from tilework.importer.node_names import domain_of
from tilework.system.shortage import raise_if_out_of_memory

InputTypes: TypeAlias = tuple[tuple[DType, int] | None, ...]  # each input's type and rank
_DOMAIN = "tilework.body"


def has_function_body(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def function_body(
    node: NodeProto, schema: OpSchema, opset: int, types: InputTypes
) -> tuple[GraphProto, dict[str, int]]:
    """Expand a node into a graph of other operators. Also returns the opsets that the graph uses.

    The graph reads the node's inputs and writes its outputs under their own names.
    """
    call = NodeProto.FromString(node.SerializeToString())
    given = {each.name for each in call.attribute}
    call.attribute.extend(
        each.default_value for name, each in schema.attributes.items() if name not in given and each.default_value.name
    )
    try:
        function = _function(call, schema, opset, types)
        call.domain = function.domain = _DOMAIN
        function.name = call.op_type
        inputs, outputs = (
            [onnx.ValueInfoProto(name=x) for x in dict.fromkeys(side) if x] for side in (call.input, call.output)
        )
        opsets = [*function.opset_import, helper.make_opsetid(_DOMAIN, 1)]
        model = helper.make_model(
            helper.make_graph([call], "body", inputs, outputs), opset_imports=opsets, functions=[function]
        )
        graph = onnx.inliner.inline_local_functions(model).graph
    except Exception as error:  # the C++ code raises many types
        raise_if_out_of_memory(error)
        raise ModelError(f"its inputs or attributes are invalid ({error})") from None
    del graph.input[:]
    return graph, {domain_of(entry.domain): entry.version for entry in function.opset_import}


def _function(call: NodeProto, schema: Any, opset: int, types: InputTypes) -> Any:
    """Get the schema's function for this opset. Some functions depend on the node's attributes and input types."""
    if schema.has_function:
        version = max(each for each in schema.function_opset_versions if each <= opset)
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))
    declared = [
        helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(each[0]), [None] * each[1])
        if each
        else TypeProto()
        for each in (*types, *[None] * (len(call.input) - len(types)))
    ]
    version = max(each for each in schema.context_dependent_function_opset_versions if each <= opset)
    content = schema.get_context_dependent_function_with_opset_version(
        version, call.SerializeToString(), [each.SerializeToString() for each in declared]
    )
    if not content:
        raise ValueError("the specification defines no result for them")
    return FunctionProto.FromString(content)
