"""An ONNX graph as a differentiable `nn.Module`."""
