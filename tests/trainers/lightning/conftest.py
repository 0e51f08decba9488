from support.jobs import preload

preload("packprep.runtime.hf.trainer", "packprep.runtime.lightning")
