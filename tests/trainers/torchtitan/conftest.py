from support.jobs import preload

preload("packprep.runtime.torchtitan", "torchtitan.trainer")
