"""Import this before a peer that uses TorchScript. On a torch without it, those functions run eagerly."""

import torch

if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function
