"""Check without a GPU that nvcc's code for the rules gives the same bits as the C++ compiler's.

The CUDA simulator is built by the C++ compiler, and so cannot see what nvcc does differently. This compiles probes.cpp
with both, translates nvcc's PTX to C, and runs the two on the same inputs. What ptxas makes of the PTX is not checked.
"""
