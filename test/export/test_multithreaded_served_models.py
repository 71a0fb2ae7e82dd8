# Owner(s): ["oncall: export"]
"""What other threads see of an export, by torch.export or to ONNX."""

import io
import unittest
from unittest import mock

from thread_test_utils import Gate, Hooked, in_started_thread, in_thread, ThreadTestCase

import torch
from torch._dynamo.test_case import run_tests


class SwappedWeightTests(ThreadTestCase):
    def during_export_of(self, use):
        gate, self.x = Gate(), torch.ones(4)
        model = Hooked(gate.hold)
        self.expected = model.linear(self.x).detach()
        self.weight = model.linear.weight.detach().clone()
        program, result = self.during(
            lambda: torch.export.export(model, (self.x,), strict=False),
            gate,
            lambda: use(model),
        )
        self.assertEqual(program.module()(self.x), self.expected)
        return result

    def assert_real(self, tensor, expected):
        self.assertIs(type(tensor), torch.Tensor, "got a fake tensor")
        self.assertEqual(tensor, expected)

    def test_state_dict(self):
        state = self.during_export_of(lambda model: model.state_dict())
        self.assert_real(state["linear.weight"], self.weight)

    def test_inference(self):
        for mode in torch.no_grad, torch.inference_mode:
            result = self.during_export_of(mode()(lambda model: model(self.x)))
            self.assert_real(result, self.expected)

    def test_training_names_the_cause(self):
        with self.assertRaisesRegex(RuntimeError, "Another thread is exporting"):
            self.during_export_of(lambda model: model(self.x))

    def test_fake_tensors_of_a_finished_export_stay_fake(self):
        program = torch.export.export(
            torch.nn.Linear(4, 4), (torch.ones(4),), strict=False
        )
        fake = next(iter(program.graph.nodes)).meta["val"]
        self.assertIs(type(in_thread(lambda: fake + 1)), type(fake))


class Branching(torch.nn.Module):
    def __init__(self, hook):
        super().__init__()
        self.hook = hook

    def forward(self, x):
        self.hook()
        return x.sin() if torch.onnx.is_in_onnx_export() else x.cos()


class OnnxExportTests(ThreadTestCase):
    def setUp(self):
        super().setUp()
        # The only step of the TorchScript exporter that needs the onnx package.
        package = "torch.onnx._internal"
        if torch.__version__ >= "2.9":
            package += ".torchscript_exporter"
        patch = mock.patch(
            f"{package}.onnx_proto_utils._add_onnxscript_fn", lambda proto, _: proto
        )
        patch.start()
        self.addCleanup(patch.stop)

    def export(self, hook):
        out = io.BytesIO()
        torch.onnx.export(Branching(hook), (torch.ones(3),), out, dynamo=False)
        self.assertIn(b"Sin", out.getvalue())

    def test_torchscript_exports_overlap(self):
        a, b = Gate(), Gate()
        self.crossed(lambda: self.export(a.hold), a, lambda: self.export(b.hold), b)

    def test_flag_is_false_in_other_threads(self):
        gate = Gate()
        _, seen = self.during(
            lambda: self.export(gate.hold), gate, torch.onnx.is_in_onnx_export
        )
        self.assertFalse(seen, "the flag leaked")

    def test_flag_reaches_a_thread_that_the_model_starts(self):
        seen = []
        self.export(
            lambda: seen.append(in_started_thread(torch.onnx.is_in_onnx_export))
        )
        self.assertEqual(seen, [True])
        self.assertFalse(torch.onnx.is_in_onnx_export())

    @unittest.skipIf(torch.__version__ < "2.8", "this exporter sets no flag")
    def test_flag_of_the_dynamo_exporter_is_its_own(self):
        from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag

        def flag_after(gate):
            gate.hold()
            return torch.onnx.is_in_onnx_export()

        a, b, export = Gate(), Gate(), set_onnx_exporting_flag(flag_after)
        seen = self.crossed(lambda: export(a), a, lambda: export(b), b)
        self.assertTrue(all(seen), "the flag was cleared")


if __name__ == "__main__":
    run_tests()
