#!/bin/sh
# Builds for DLA on Orin, TensorRT 10.3 (JetPack 6.2), INT8. Keep it beside the model, and run it on
# the device. Arguments are passed on to trtexec.
#
# Preprocessing: as for the original model.
cd "$(dirname "$0")" || exit
PATH="$PATH":/usr/src/tensorrt/bin
exec trtexec \
  --onnx=net.dla.onnx \
  --saveEngine=net.dla.engine \
  --useDLACore=0 \
  --fp16 \
  --int8 \
  --calib=net.dla.cache \
  --allowGPUFallback \
  "$@"
# opcheck replaces this file unless it was edited: 4f2a1c9957b9f521b2b870f159cc00d0
