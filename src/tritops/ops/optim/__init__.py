"""The tensor-list ops of an optimizer's step: PyTorch's, Apex's and those of `tritops.optim`."""
