"""Test doubles for the GPU and for NCCL, which the machines that run these tests lack."""
