"""Uses that change how parameters are stored, trained and updated."""

import torch
from torch import Tensor, nn

from te_conformance.workloads.grid.use import Use
from te_conformance.workloads.update.master_weights import write_whole


class Frozen(Use):
    pattern = "frozen:*"

    def prepare(self, parameter: nn.Parameter, block: int) -> None:
        of_its_kind = "frozen:matrices" if parameter.dim() == 2 else "frozen:vectors"
        if self.row.has(of_its_kind) or (block == 0 and self.row.has("frozen:first_block")):
            parameter.requires_grad_(False)


class MainGrad(Use):
    pattern = "fuse_wgrad_accumulation*"

    def prepare(self, parameter: nn.Parameter, block: int) -> None:
        if parameter.dim() == 2 and parameter.requires_grad:
            main_grad = torch.zeros(parameter.shape, device=self.target.device)
            vars(parameter)["main_grad"] = main_grad
            if self.row.has("fuse_wgrad_accumulation:as_megatron"):
                narrow = main_grad.to(self.row.precision.dtype)
                vars(parameter).update(main_grad=narrow, grad_added_to_main_grad=False)


class Quantized(Use):
    pattern = "quantized_model_init*"

    def quantizes_parameters(self, resumed: bool) -> bool:
        return resumed or not self.row.has("quantized_model_init:on_resume")


class WrittenByAdam(Use):
    pattern = "FusedAdam"

    def write(self, parameter: nn.Parameter, values: Tensor) -> bool:
        """A step at a learning rate of zero, which only copies the master weights out."""
        make, masters = self.target.part("FusedAdam"), values.float()
        adam = make([parameter], 0, master_weights=True, use_decoupled_grad=True)
        vars(parameter)["decoupled_grad"] = torch.ones_like(masters)
        adam.step()
        adam.set_scaled_state(parameter, "master_param", masters)
        adam.step()
        return True


class CastFromMasters(Use):
    pattern = "cast_master_weights_to_fp8"

    def write(self, parameter: nn.Parameter, values: Tensor) -> bool:
        if is_matrix := values.dim() == 2:
            write_whole(self.target, [parameter], [values])
        return is_matrix


class RawUpdate(Use):
    pattern = "quantized_model_init:raw_update"

    def write(self, parameter: nn.Parameter, values: Tensor) -> bool:
        if is_matrix := values.dim() == 2:
            self.target.overwrite_bytes(parameter, values)
        return is_matrix
