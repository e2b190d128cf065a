"""Fine-tune a pretrained ResNet-18 on PICTURES, a folder that has a folder for each class.

    mpirun -n 4 python examples/torch_fine_tune.py PICTURES RUN

The model goes to the folder RUN. If the job is killed, repeat the command on any number of ranks.
"""

import sys

import timm
import torch

import fastdist as fd

pictures, run = sys.argv[1:]
data = fd.load_data(pictures, image_size=128)

torch.manual_seed(0)  # for the new last layer
resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=data.outputs)

# The pixels come from 0 to 1, but the ResNet learned from standardised colours.
standardise = torch.nn.BatchNorm2d(3, affine=False)
network = torch.nn.Sequential(standardise, resnet)
network.to(memory_format=torch.channels_last)

optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3, fused=True)
fd.fit(network, data, optimizer=optimizer, epochs=5, batch_size=32, schedule="cosine", out=run, resume=True)
