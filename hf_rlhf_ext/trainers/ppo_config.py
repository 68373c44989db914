"""`training_args.bin` of formats 1 and 2 is a pickle that names this module, so `torch.load` needs it."""

from ..rl.config import PPOConfig as PPOConfig
