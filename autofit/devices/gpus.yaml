# The cards that `autofit plan` knows, from the least memory to the most.
#
# memory_gib   the total that CUDA reports, from which a job's context also comes
# bandwidth    GB/s
# tflops       dense 16-bit tensor-core rate with sums in fp32; fp32_tflops is without tensor cores
# capability   CUDA's compute capability. From 8 on, a card has bf16 and the flash attention kernel
# sustained    the share of tflops that large products keep up. Set from training runs where `source` says so,
#              and assumed elsewhere
# context_mib  what the process holds outside torch's allocator. Measured where `source` says so, and assumed elsewhere
#
# The repositories that `source` names:
#   github.com/winston-zhang-orz/gpu-specs@097f0fb3, specs.md
#   github.com/Lightning-AI/pytorch-lightning@d56ab954, fabric/utilities/throughput.py, after NVIDIA's sheets
#   github.com/astroC86/gpu-datasheet, README.md, after NVIDIA's sheets
# A GeForce card's tflops is derived: its tensor cores do twice its fp32 rate when they sum in fp32.

rtx-3060:
  {memory_gib: 11.6, bandwidth: 360, tflops: 25.5, fp32_tflops: 12.74, capability: 8.6, sustained: 0.9, context_mib: 300,
   source: "memory derived, as 97% of 12 GiB; bandwidth and fp32 rate from topcpu.net; tflops derived"}
t4:
  {memory_gib: 14.5625, bandwidth: 300, tflops: 65, fp32_tflops: 8.1, capability: 7.5, sustained: 0.36, context_mib: 141,
   source: "memory, context and sustained share from the runs in fitcheck-llm 0.3.1; the rest from winston-zhang-orz/gpu-specs"}
v100:
  {memory_gib: 15.5, bandwidth: 900, tflops: 125, fp32_tflops: 15.7, capability: 7.0, sustained: 0.7, context_mib: 400,
   source: "the 16 GB SXM2 card; memory derived, as 97% of 16 GiB; the rest from winston-zhang-orz/gpu-specs"}
a10:
  {memory_gib: 21.98, bandwidth: 600, tflops: 125, fp32_tflops: 31.2, capability: 8.6, sustained: 0.6, context_mib: 400,
   source: "not the A10G; memory is the least that CUDA reports in public logs, which reach 22.2 GiB;
            the rest from winston-zhang-orz/gpu-specs"}
l4:
  {memory_gib: 22.03, bandwidth: 300, tflops: 121, fp32_tflops: 30.3, capability: 8.9, sustained: 0.5, context_mib: 500,
   source: "memory is the least that CUDA reports in public logs, which reach 22.2 GiB; the rest from winston-zhang-orz/gpu-specs"}
rtx-3090:
  {memory_gib: 23.3, bandwidth: 936, tflops: 71.2, fp32_tflops: 35.6, capability: 8.6, sustained: 0.9, context_mib: 400,
   source: "memory derived, as 97% of 24 GiB; bandwidth from github.com/xiaozheyao/triteia; fp32 rate from Lightning-AI/pytorch-lightning;
            tflops derived"}
rtx-4090:
  {memory_gib: 23.61, bandwidth: 1008, tflops: 165.2, fp32_tflops: 82.6, capability: 8.9, sustained: 0.9, context_mib: 500,
   source: "memory from torch's message in github.com/pinokiofactory/flux-webui/issues/11; bandwidth from winston-zhang-orz/gpu-specs;
            fp32 rate from Lightning-AI/pytorch-lightning; tflops derived"}
rtx-5090:
  {memory_gib: 31.34, bandwidth: 1792, tflops: 209.5, fp32_tflops: 104.75, capability: 12.0, sustained: 0.9, context_mib: 500,
   source: "memory and capability as CUDA reports them in public logs; bandwidth from spheron.network/blog/nvidia-rtx-5090-specs;
            fp32 rate derived from the 21,760 cores and 2,407 MHz at pcspecchart.com; tflops derived"}
a100-40gb:
  {memory_gib: 39.2, bandwidth: 1555, tflops: 312, fp32_tflops: 19.5, capability: 8.0, sustained: 0.8, context_mib: 520,
   source: "the SXM4 card; memory derived, as 98% of 40 GiB; the rest from winston-zhang-orz/gpu-specs"}
l40s:
  {memory_gib: 44.4, bandwidth: 864, tflops: 362, fp32_tflops: 91.6, capability: 8.9, sustained: 0.6, context_mib: 520,
   source: "memory is the L40's, from torch's message in github.com/QwenLM/Qwen3-VL/issues/2097; the rest from winston-zhang-orz/gpu-specs"}
a100-80gb:
  {memory_gib: 79.0, bandwidth: 2039, tflops: 312, fp32_tflops: 19.5, capability: 8.0, sustained: 0.8, context_mib: 520,
   source: "the SXM4 card; memory derived, as 1 GiB less than 80; sustained share from IBM's LLMFineTuningBench;
            the rest from winston-zhang-orz/gpu-specs"}
h100-pcie:
  {memory_gib: 79.0, bandwidth: 2048, tflops: 756, fp32_tflops: 51.2, capability: 9.0, sustained: 0.58, context_mib: 770,
   source: "memory derived, as 1 GiB less than 80; bandwidth from winston-zhang-orz/gpu-specs; rates from Lightning-AI/pytorch-lightning"}
h100:
  {memory_gib: 79.17, bandwidth: 3350, tflops: 989.4, fp32_tflops: 66.9, capability: 9.0, sustained: 0.75, context_mib: 770,
   source: "the SXM card; memory, context and sustained share from autofit's own screens; bandwidth from astroC86/gpu-datasheet;
            rates from Lightning-AI/pytorch-lightning"}
rtx-pro-6000:
  {memory_gib: 94.97, bandwidth: 1792, tflops: 503.8, fp32_tflops: 125.95, capability: 12.0, sustained: 0.75, context_mib: 520,
   source: "the 600 W Blackwell Workstation Edition; memory from the log in github.com/antirez/ds4/issues/431; capability from public logs;
            bandwidth from hardware-corner.net; rates from hmc-tech.com"}
h200:
  {memory_gib: 139.0, bandwidth: 4800, tflops: 989.4, fp32_tflops: 66.9, capability: 9.0, sustained: 0.75, context_mib: 770,
   source: "memory derived: CUDA reports 139.7 to 139.8 GiB in public logs; bandwidth from astroC86/gpu-datasheet, whose rates equal the H100's"}
b200:
  {memory_gib: 178.35, bandwidth: 7700, tflops: 2250, fp32_tflops: 75, capability: 10.0, sustained: 0.65, context_mib: 770,
   source: "the 180 GB HGX card; memory and capability as CUDA reports them in public logs; tflops from
            glennklockwood.com/garden/processors/B200; bandwidth and fp32 rate from the HGX B200 table at zdszero.github.io"}
