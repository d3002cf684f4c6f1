// A stand-in for NVIDIA's driver, which answers the core's questions about one card.
#pragma once

// As 120 for compute capability 12.0, and 12090 for CUDA 12.9.
extern "C" void pretend_card(int architecture, int driver_version);
