"""The steps of FusedAdam and FusedSGD, in FP32."""

import torch

from simulated_gpu.cublas import require
from te_stand_in import casts
from te_stand_in.multi_tensor import launched
from te_stand_in.tensors import torch_dtype


def _store(target, values, skip=None):
    """A kernel writes through a pointer, so autograd sees no change."""
    values = values.view_as(target)
    target.data.copy_(values if skip is None else target.where(skip, values))


def adam(gradient, weight, mean, square, options, skip=None):
    """Updates both moments and returns the new weight."""
    lr, beta1, beta2, eps, step, decoupled, corrects_bias, decay = options
    beta1, beta2 = torch.tensor(beta1), torch.tensor(beta2)
    gradient, weight = gradient.float().view_as(weight), weight.float()
    if not decoupled:
        gradient = gradient + decay * weight
    first = beta1 * mean.float() + (1 - beta1) * gradient
    second = beta2 * square.float() + (1 - beta2) * gradient * gradient
    _store(mean, first, skip)
    _store(square, second, skip)
    if corrects_bias:
        first /= (1 - beta1.double() ** step).float()
        second /= (1 - beta2.double() ** step).float()
    update = first.div_(second.sqrt_().add_(eps))
    return weight - lr * (update + decay * weight if decoupled else update)


def multi_tensor_adam(chunk, flag, lists, *options):
    for gradient, weight, mean, square, *master in launched(lists):
        new = adam(gradient, master[0] if master else weight, mean, square, options)
        for target in (weight, *master):
            _store(target, new)


def multi_tensor_adam_capturable(chunk, flag, lists, *options):
    """Only this form of Adam obeys the flag. It also leaves the gradients unscaled."""
    skip, (*options, scale_inv) = flag.reshape(()) == 1, options
    for gradient, weight, mean, square, *master in launched(lists):
        unscaled = gradient.float() * scale_inv
        _store(gradient, unscaled, skip)
        new = adam(unscaled, master[0] if master else weight, mean, square, options, skip)
        for target in (weight, *master):
            _store(target, new, skip)


def multi_tensor_adam_param_remainder(chunk, flag, lists, *options):
    """The FP32 weight is the BF16 weight's bits, plus a signed 16-bit remainder."""
    for gradient, weight, mean, square, remainder in launched(lists):
        bits = (weight.view(torch.int16).int() << 16) + remainder
        bits = adam(gradient, bits.view(torch.float32), mean, square, options).view(torch.int32)
        upper = (bits + 0x8000) >> 16
        _store(weight.view(torch.int16), upper)
        _store(remainder, bits - (upper << 16))


def multi_tensor_adam_fp8(chunk, flag, lists, *options):
    *options, dtype = options
    require(all(x.dtype == torch.float32 for x in lists[2]), "First moment must be Float32")
    for gradient, codes, mean, square, master, scale, amax, scale_inv in launched(lists):
        _store(master, adam(gradient, master, mean, square, options))
        _store(codes, casts.to_codes(master * scale, torch_dtype(dtype)))
        amax.data.clamp_(min=casts.amax_of(master))
        _store(scale_inv, 1 / scale)


def multi_tensor_sgd(
    chunk, flag, lists, decay, momentum, dampening, lr, nesterov, first_run, decays_last, scale
):
    skip = flag.reshape(()) != 0
    for gradient, weight, velocity, *copy in launched(lists):
        update, decayed = gradient.float() * scale, decay * weight.float() if decay else 0
        update += 0 if decays_last else decayed
        if momentum:
            moved = update if first_run else velocity.float() * momentum + (1 - dampening) * update
            _store(velocity, moved, skip)
            update = update + momentum * moved if nesterov else moved
        update = -lr * (update + decayed if decays_last else update)
        _store(weight, weight + update.to(weight.dtype), skip)  # The kernel rounds the step first.
        for target in copy:
            _store(target, weight, skip)


KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        multi_tensor_adam,
        multi_tensor_adam_capturable,
        multi_tensor_adam_param_remainder,
        multi_tensor_adam_fp8,
        multi_tensor_sgd,
    )
} | {"multi_tensor_adam_capturable_master": multi_tensor_adam_capturable}
