"""Fine-tune a pretrained ResNet-18 on a folder that has a folder of pictures for each class.

mpirun -n 4 python examples/torch_fine_tune.py PICTURES RUN. If it is killed, repeat that, on any ranks.
"""

import sys

import timm
import torch

import fastdist as fd

pictures, run = sys.argv[1:]
data = fd.load_data(pictures, image_size=128)

torch.manual_seed(0)  # for the new last layer
resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=data.outputs)
# The pictures come from 0 to 1, and the network learned from standardised colours.
network = torch.nn.Sequential(torch.nn.BatchNorm2d(3, affine=False), resnet)
network.to(memory_format=torch.channels_last)

optimizer = torch.optim.AdamW(network.parameters(), 1e-3, fused=True)
fd.fit(network, data, optimizer=optimizer, epochs=5, batch_size=32, schedule="cosine", out=run, resume=True)
