"""A call's plan is data: its buffers, and its launches with named arguments. One executor runs all plans.

symbols     a call's sizes and numeric options, and the arithmetic on them
buffers     tensors as a plan sees them
plan        what a back end builds
writer      from a plan to a Python function
executor    finding, caching and running those functions
"""
