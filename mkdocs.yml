site_name: packprep
site_dir: build/site
strict: true
hooks: [scripts/manual_hook.py]
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Tasks: [fine-tune.md, megatron.md, compare.md, resume.md, stages.md]
  - "Reference: data": [corpora.md, text.md, keys.md, bundles.md, images.md, blends.md]
  - "Reference: planning": [flags.md, planning.md, cost-model.md, inspect.md, scale.md, python.md]
  - "Reference: training": [trainers.md, models.md, reader.md, distributed.md, hugging-face.md, online.md, export.md]
  - Background: [comparison.md, benchmarks.md, format.md, architecture.md]
