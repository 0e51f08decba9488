"""TRL's DPOTrainer, KTOTrainer and RewardTrainer on packs, with TRL's own code for the loss.

The model runs on the pack. `padded` then lays its outputs out as TRL's padded batch would have
them, and `replayed` hands those to TRL's `compute_loss`. `trainers` has what differs between the
three, and `mismatched` KTO's estimate of the divergence.
"""
