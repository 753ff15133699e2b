from trueact._hooks.patching import Patch

PATCHES: list[Patch] = []
