"""Run independent tasks on threads, in processes or on a cluster, and show their progress."""
