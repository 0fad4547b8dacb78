# Detectron2 and what is compiled against it. tools/run builds this, and pip adds the rest.
# Python and torch are older than elsewhere in the project, as Detectron2's builds are.
# The build strings stay open here. tools/run adds [build=cuda*] where there is an NVIDIA driver.
name: plate-det2
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - detectron2=0.6
  - pytorch>=2.10,<2.11
  - torchvision
  - libblas=*=*mkl
  - py-opencv=*=headless*
