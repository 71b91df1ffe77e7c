"""Layers that several spaces use."""

from torch import nn


def conv(inputs: int, outputs: int, k: int = 1, stride: int = 1, groups: int = 1, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, k, stride, dilation * (k // 2), dilation, groups, bias=False)


def conv_bn(inputs: int, outputs: int, k: int = 1, stride: int = 1, groups: int = 1) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs, k, stride, groups), nn.BatchNorm2d(outputs))


def conv_bn_relu(inputs: int, outputs: int, k: int = 1, stride: int = 1, groups: int = 1) -> nn.Sequential:
    return conv_bn(inputs, outputs, k, stride, groups).append(nn.ReLU(inplace=True))


def relu_conv_bn(inputs: int, outputs: int, k: int = 1, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), *conv_bn(inputs, outputs, k, stride))


def head(inputs: int, classes: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))
