cmake_minimum_required(VERSION 3.18)
project(k3_kernels LANGUAGES NONE)
