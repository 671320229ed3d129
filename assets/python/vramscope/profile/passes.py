"""The pass that was under way or had just ended: its model, its optimizers, its inputs and its graph."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

from ..frameworks.base import Form
from ..holders.kinds import Role
from ..holders.scan import Scan
from . import batches, optimizers
from .calls import Calls
from .graph import Graph
from .modules import Model, has_parameters, number_in, tops_of
from .widths import Widths

# A parameter that is used this often is in a loop, such as one over time.
LOOP_USES = 3
# Hugging Face's new name, and the one that it replaces.
_ENABLING = ("activation_checkpointing_enable", "gradient_checkpointing_enable")
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer", "depth")


class Pass:
    def __init__(self, scan: Scan, calls: Calls) -> None:
        self.scan, self.calls, self.graph = scan, calls, Graph(scan)
        graph = self.graph
        # The calls of modules that have parameters, innermost first.
        self.running = [call for call in calls.of_modules if has_parameters(scan, call.locals["self"])]
        # All that those calls' variables lead to. Once the model has returned, any graph may be the step's.
        self.reached = graph.behind(value for call in calls.inside for value in call.locals.values())
        is_forward = self.running and calls.phase == "forward"
        # So is what the model has put aside in an attribute, for later in the same pass.
        self.reached |= graph.branches_off(self.reached) if is_forward else set()
        self.nodes = self.reached if is_forward else graph.behind(graph.owners())
        self.has_graph = not self.nodes.isdisjoint(graph.operations)
        self.is_compiled = any(call.is_generated for call in calls.all) or graph.has(
            self.nodes, "CompiledFunction"
        )
        found = optimizers.of_job(scan)
        self.model = self._find_model(found)
        self.optimizers = [each for each in found if each.sizes.keys() & self.model.parameters.keys()]
        inputs = batches.inputs_of(scan, calls, graph.saved_tensors())
        self.batch, inputs = batches.describe(calls, inputs, self.model)
        if not self.batch and not self.running:
            self.batch, inputs = batches.describe(calls, self._unnamed_inputs(), self.model)
        # Without a model's call, only a tensor with the batch's size is known to be an input.
        size = self.batch and self.batch["shape"][0]
        self.inputs = inputs if self.running else [each for each in inputs if each.form.shape[0] == size]
        # The graphs of earlier calls of the model, which came in with its arguments.
        behind = graph.behind(each.tensor for each in self.inputs) if is_forward else set()
        self.history = behind if graph.uses(behind, self.model.parameters) >= LOOP_USES else set()
        self._weight_type = self._commonest_weight()
        self.widths = Widths(self.model, self.inputs, self._activation_width(), self._seen_inputs())

    def _find_model(self, known: list[optimizers.Optimizer]) -> Model:
        """The running module, with whatever is trained along with it."""
        scan, calls = self.scan, self.calls
        if calls.phase == "loading":
            values = [value for call in calls.all if not call.is_users for value in call.locals.values()]
            return Model(scan, [each for each in reversed(values) if calls.role_of(each) is Role.MODULE])
        running = [call.locals["self"] for call in self.running[-1:] if calls.phase == "forward"]
        if running and not self.has_graph and not self.is_compiled:
            return Model(scan, running)
        tops = [Model(scan, [scan.rows.paths.graph.objects[node]]) for node in tops_of(scan)]
        if calls.phase == "building":
            return Model(scan, [top.modules[0].item for top in tops])
        used = {key for key, node in self.graph.numbers.items() if node in self.nodes}
        used.update(Model(scan, running).parameters)

        def order(top: Model) -> tuple[bool, bool, int]:
            """Those that have run come first, then the running one, and then the largest."""
            is_running = any(id(each) in top.places for each in running)
            return used.isdisjoint(top.parameters), is_running, -top.bytes_of()

        tops.sort(key=order)
        if not any(used & top.parameters.keys() for top in tops):
            used = {key for each in known for key in each.sizes} or {
                key for top in tops[:1] for key in top.parameters
            }
        # One that has never stepped is still to come, and is not left over from an earlier run.
        for each in known:
            used.update(each.sizes if used & each.sizes.keys() or not each.has_stepped else ())
        return Model(scan, [*(top.modules[0].item for top in tops if used & top.parameters.keys()), *running])

    def _unnamed_inputs(self) -> list[batches.Input]:
        """After `model(x.cuda())` only the graph has them. It may have reshaped them, so a setting must agree."""
        weights = {each.form.shape for each in self.model.parameters.values()}
        forms = ((each, self.scan.form_of(each)) for each in self.graph.first_saved(self.nodes))
        return [
            batches.Input("", each, form)
            for each, form in forms
            if form and len(form.shape) > 1 and form.shape not in weights
        ]

    def _commonest_weight(self) -> tuple[str, int]:
        sizes: Counter[tuple[str, int]] = Counter()
        for each in self.model.parameters.values():
            sizes[each.form.dtype, each.form.width] += each.form.elements
        return sizes.most_common(1)[0][0] if sizes else ("float32", 4)

    def _activation_width(self) -> int:
        """Autocast is a setting of the job's own thread, so it shows only in what the pass has made."""
        calls, forms = self.calls, self.graph.products(self.nodes)
        if not forms:
            values = (value for call in calls.inside for value in call.locals.values())
            forms = [form for form in map(self.scan.form_of, values) if form and form.is_float]
        is_half = any(form.width == 2 for form in forms) or calls.is_in("decorate_autocast", "/torch/")
        if self.running and not self.has_graph:
            is_half |= any(call.mentions("autocast") for call in calls.outside[:1])
        return 2 if is_half else max(self._weight_type[1], 2)

    def _seen_inputs(self) -> dict[int, Form]:
        """The real input of each running module, by its place."""
        seen = {}
        for call in self.running:
            place, form = (
                self.model.places.get(id(call.locals["self"])),
                self.graph.first_form(call.arguments),
            )
            if place is not None and form and form.is_float:
                seen[place] = form
        return seen

    def _whole_weights(self) -> int | None:
        """Of a model that is being built, those that it would have with all of its layers. None if that is unknown."""
        model = self.model
        tables = [call.locals for call in self.calls.all if call.code.co_name == "__init__"]
        tables += [
            self.calls.fields_of(value)
            for table in tables
            for name, value in table.items()
            if name == "config"
        ]
        depth = next(filter(None, (number_in(table, *_DEPTHS) for table in tables)), None)
        alike: dict[str, list[int]] = {}
        for place, module in enumerate(model.modules):
            if module.is_layer or module.parent is None:
                inside = (each for it in model.modules[place : module.end] for each in it.parameters)
                alike.setdefault(module.class_name, []).append(sum(each.form.bytes for each in inside))
        layers = max(alike.values(), key=lambda sizes: (len(sizes) > 1, sum(sizes)), default=[])
        if not depth or not 1 < len(layers) <= depth:
            return None
        return model.bytes_of() - sum(layers) + max(layers) * depth

    def describe_model(self) -> dict[str, Any] | None:
        model, scan = self.model, self.scan
        if not model.parameters:
            return None
        parameters = list(model.parameters.values())
        running = Model(scan, [self.running[-1].locals["self"]]) if self.running else model
        modes = [each.fields.get("training") is True for each in running.modules if each.parameters]
        is_checkpointed = self.graph.is_checkpointed(self.nodes) or self.calls.is_in(
            "", "/torch/utils/checkpoint.py"
        )
        switches = {name: model.setting(name) for name in ("gradient_checkpointing", "grad_checkpointing")}
        is_asked = any(value is True for values in switches.values() for value in values)
        is_inductor = any(
            name.startswith("torch._inductor.runtime.compile_tasks.") for name in list(sys.modules)
        )
        embeddings = [each for it in model.modules if it.number("num_embeddings") for each in it.parameters]
        dense = model.setting("in_features") + model.setting("normalized_shape")
        is_building = self.calls.phase == "building"
        whole = self._whole_weights() if is_building else model.bytes_of()
        return {
            "class": model.modules[0].class_name,
            "is_transformers": any(
                "transformers.PreTrainedModel" in each.kind.names for each in model.modules
            ),
            "dtype": self._weight_type[0],
            "weights": whole or model.bytes_of(),
            "is_whole": whole is not None,
            "on_device": sum(each.form.bytes for each in parameters if scan.is_on_device(each.tensor)),
            "trainable": whole or 0 if is_building else model.bytes_of(only_trainable=True),
            "embeddings": sum(each.form.bytes for each in embeddings),
            "largest_trainable": max(
                (each.form.bytes for each in parameters if each.is_trainable), default=0
            ),
            "modules_training": sum(modes),
            "modules_evaluating": len(modes) - sum(modes),
            "norms_by_batch": any(
                "BatchNorm" in it.class_name and it.fields.get("training") is True for it in model.modules
            ),
            "is_convolutional": len(model.setting("kernel_size")) > len(dense),
            "has_fixed_side": any(map(model.setting, ("image_size", "img_size")))
            or any("pos" in each.name for each in parameters),
            "activation_width": self.widths.size,
            "autocast": self.widths.size == 2 and self._weight_type[1] == 4,
            "checkpointing": "on" if is_checkpointed else "idle" if is_asked else "off",
            "checkpointing_switch": next((name for name, values in switches.items() if values), None),
            "checkpointing_method": next(
                (it for it in _ENABLING if it in model.modules[0].kind.attributes), _ENABLING[-1]
            ),
            "compiler": ("inductor" if is_inductor else "other") if self.is_compiled else None,
            "copies_gradients": any(value is False for value in model.setting("gradient_as_bucket_view")),
        }
