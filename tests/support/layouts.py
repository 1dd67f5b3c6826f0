"""The same values in other strides. What lies between them is NaN."""

import torch

LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "heads-first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x * torch.nan, x, x * torch.nan], 2)[:, :, x.shape[2] : 2 * x.shape[2]],
    "odd-offset": lambda x: torch.cat([x.new_full((1,), torch.nan), x.flatten()])[1:].view_as(x),
}


def laid_out(case, layout):
    return case.with_(**{name: LAYOUTS[layout](x) for name, x in case.floats.items() if x.dim() > 2})
