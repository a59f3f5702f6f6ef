"""Private. Makes a torch module faster, and checks that its answers stay close enough.

plan             the settings of the load in progress; imports no torch
user_models      `surehand.accelerate`, for a user's own handler
accelerate       prepares a module, compares it with reference answers, or falls back to float32
prepared         finds or makes the files that `pack` prepares
precision        converts a ready-made handler's own network to half precision, in place
references       how far an answer may be from float32's
float32          runs an accelerated model on its own float32 weights, as the audit does
tf32             torch's switches for TF32; imports torch only when it must
backends         eager, torch.compile and ONNX Runtime, in each precision
onnx_export      exports a module to ONNX, and runs the graph
runtime_trial    chooses between torch and ONNX Runtime when no runtime is set
int8             quantisation for torch, which onnx_int8 repeats for an ONNX graph
encoders         applies all of this to a transformers encoder
unpadded         runs an encoder without padding, by bert_layers or attention_interface
attention        attention over texts that are stored without padding
image_networks   applies all of this to a transformers image classifier
close_calls      finds the items that a classifier should run again in float32
padding          tests whether padding changes a model's answers
packed_linear    faster linear layers on a CPU, in the same precision
decoders         replaces a generator's linear layers with those of decoder_kernels
decoder_kernels  float32 and int8 products for the few rows of a decoding step
ctranslate       converts a generator or Whisper to CTranslate2, and checks it
rotation         makes the Llama family's weights suit CTranslate2's int8
"""
