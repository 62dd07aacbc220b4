// nvcc's probes of one family. translate.py writes this table, in C.
#pragma once

struct PtxProbe {
  int rule, grad_mask, precision;
  // As in a launch, each argument is the address of the kernel's own.
  void (*run)(void* inputs, void* parameters, void* outputs);
};

extern const struct PtxProbe ptx_probes[];
extern const int ptx_probe_count;
