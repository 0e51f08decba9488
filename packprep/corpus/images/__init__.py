"""Rows with images. Only `--processor`, or a plan that was made with it, loads this folder.

`rows` takes a row's images out, and leaves `<image>` in their places. `files` reads their headers,
and `families` gives their tokens by a processor's rule. `encoder` joins those into samples, beside
a `table` of the images, which `embedded` completes for those that lie in the corpus's own files.
`cuts` keeps `--overlong` out of them, and `pieces` gives each planned piece its images.
"""
