"""The matrix product that the linear and MoE layers share."""
