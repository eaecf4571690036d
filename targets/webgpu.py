"""The declaration of `webgpu`: ONNX Runtime's WebGPU provider, as it answers for itself."""

from collections.abc import Sequence

from opcheck.core.errors import InputError
from opcheck.targets.asked.backend import AskedBackend
from opcheck.targets.asked.provider import PluginProvider
from opcheck.targets.backend import Release

PROVIDER = PluginProvider(
    "webgpu",
    "the WebGPU provider",
    "onnxruntime_ep_webgpu",
    "https://onnxruntime.ai/docs/execution-providers/WebGPU-ExecutionProvider.html",
    hardware="GPU",
    takes_float16_types=True,
    oldest_runtime="1.24.4",
    stand_in_environment={"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"},
    if_it_does_not_start=(
        "It needs a GPU or a software Vulkan driver: on Linux, set VK_ICD_FILENAMES to Chromium's "
        "vk_swiftshader_icd.json."
    ),
)
_INSTALLED = "installed"


class WebGpu(AskedBackend):
    name = PROVIDER.name
    device = "WebGPU"

    def releases(self) -> Sequence[Release]:
        return [Release(_INSTALLED, remark=f"whichever {PROVIDER.package} is installed")]

    def provider(self, version: str | None) -> tuple[PluginProvider, str, str]:
        if version not in (None, _INSTALLED):
            raise InputError(f"webgpu asks the installed provider, so leave out '@{version}'.")
        return PROVIDER, _INSTALLED, "ONNX Runtime's WebGPU provider"
