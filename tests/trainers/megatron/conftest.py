from support.jobs import preload

preload("megatron.training", "megatron.core.datasets.data_schedule")
