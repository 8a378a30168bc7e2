ELSEWHERE = dict.fromkeys(("_weight_norm_interface", "_weight_norm_interface_backward"), "ops/test_layers.py")
