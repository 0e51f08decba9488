"""One pass over a corpus: check it, measure it, and give its tokens random access.

`prepare` settles what is read and how. `whole` runs `one_file` on each file and joins the results.
Then `bundles` and `checks` make them ready for a plan, or `store` saves them as a token store.
"""
