"""The native form."""

import functools
from collections.abc import Mapping

import wrapt
from google.adk.plugins.base_plugin import BasePlugin
from google.adk.plugins.plugin_manager import PluginManager

from trueact._hooks.options import Judge, Options
from trueact._policy import Policy
from trueact_adk._patches import patches
from trueact_adk._runs import current_invocation


class TrueactPlugin(BasePlugin):
    """Does for one app what `trueact.instrument` does for all, and takes the same options."""

    def __init__(
        self,
        *,
        policies: Mapping[str, Policy] | None = None,
        disclose: bool = False,
        judge: Judge | None = None,
    ) -> None:
        super().__init__(name="trueact")
        self._options = Options({} if policies is None else policies, disclose, judge)
        _install()


def options_for(manager: PluginManager) -> Options | None:
    """Those of the runner's plugin. An `AgentTool` that leaves plugins out still inherits them."""
    for plugin in manager.plugins:
        if isinstance(plugin, TrueactPlugin):
            return plugin._options
    outer = current_invocation()
    return outer.native if outer is not None else None


@functools.cache
def _install() -> None:
    for patch in patches(for_plugin=True):
        wrapt.wrap_function_wrapper(patch.module, patch.attribute, patch.wrapper)
