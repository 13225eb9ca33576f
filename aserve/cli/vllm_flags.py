"""What each flag of `vllm serve` means to aserve. It covers vLLM 0.36, and flags that it dropped.

A flag is written `name` if it takes no value, `name=` if it takes one and `name+` if several.
`name=PATTERN` holds for the values that match, and `name={a,b}` for JSON with no other keys.
The first row that matches decides. A flag that matches none is aserve's own option of that name.
"""

from typing import Literal, NamedTuple


class Row(NamedTuple):
    """The text is, by verdict: aserve's flags, or `$VARIABLE`, to which an open value is appended;
    why the flag is not needed; what to do instead; and what the checkpoint has to be."""

    verdict: Literal["obeyed", "unneeded", "refused", "expects"]
    flags: str
    text: str


SHORT_NAMES = {
    "-q": "quantization",
    "-n": "nnodes",
    "-r": "node-rank",
    "-O": "optimization-level",
    "-ep": "enable-expert-parallel",
    "-sc": "speculative-config",
    "-cc": "compilation-config",
    "-ac": "attention-config",
    "-dc": "diffusion-config",
    "-asc": "api-server-count",
    "-dcp": "decode-context-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-dpn": "data-parallel-rank",
    "-dpr": "data-parallel-start-rank",
    "-dpl": "data-parallel-size-local",
    "-dpa": "data-parallel-address",
    "-dpp": "data-parallel-rpc-port",
    "-dpb": "data-parallel-backend",
    "-dph": "data-parallel-hybrid-lb",
    "-dpe": "data-parallel-external-lb",
    "-dpm": "data-parallel-multi-port-external-lb",
}

# fmt: off
TABLE = [Row(*row) for row in (  # type: ignore[arg-type]
    ("obeyed", "dtype=half", "--dtype float16"),
    ("obeyed", "dtype=float", "--dtype float32"),
    ("obeyed", "kv-cache-dtype=fp8_e4m3|fp8_ds_mla", "--kv-cache-dtype fp8"),
    ("obeyed", "model-impl=vllm", "--model-impl aserve"),
    ("obeyed", "device-memory-utilization=", "--gpu-memory-utilization"),
    ("obeyed", "disable-custom-all-reduce", "--allreduce nccl"),
    ("obeyed", "data-parallel-backend=ray worker-use-ray", "--distributed-executor-backend ray"),
    ("obeyed", "language-model-only", "--limit-mm-per-prompt.image 0"),
    ("obeyed", "rope-scaling=", "--hf-overrides.rope_scaling"),
    ("obeyed", "rope-theta=", "--hf-overrides.rope_theta"),
    ("obeyed", r"speculative-model=\[ngram\]", "--speculative ngram"),
    ("obeyed", "spec-method=", "--speculative-config.method"),
    ("obeyed", "spec-model= speculative-model=", "--speculative-config.model"),
    ("obeyed", "spec-tokens=", "--num-speculative-tokens"),
    ("obeyed", "shutdown-timeout=", "--drain-timeout"),
    ("unneeded", "hf-token=|True", "the hub's client always sends the token that it has stored"),
    ("obeyed", "hf-token=", "$HF_TOKEN"),
    ("obeyed", "download-dir=", "$HF_HUB_CACHE"),

    ("expects", "enable-expert-parallel", "experts"),
    ("expects", "runner=generate task=generate", "generates"),
    ("expects", "runner=pooling convert=embed|classify task=embed|embedding|score", "pools"),
    ("expects", "quantization=(auto[-_])?(awq|gptq|round)(_marlin)?|marlin|moe_wna16 "
     "quantization=compressed[-_]tensors|modelopt(_fp4|_mixed)?|(gpt_oss_)?mxfp4|deepseek_v4_fp8",
     "quantized"),

    ("unneeded", "runner=auto convert=auto|none task=auto max-model-len=-1|auto "
     "cpu-offload-gb=0(.0)? offload-group-size=0 scheduling-policy=fcfs response-role=assistant "
     r'logprobs-mode=raw_logprobs allowed-methods+\["\*"\] allowed-headers+\["\*"\] nnodes=1 '
     "node-rank=0 sse-keep-alive-interval=0 tool-strict-level=auto lora-dtype=auto "
     "quantization=[Nn]one",
     "that is what aserve does anyway"),
    ("unneeded", "kv-cache-dtype=b?float16", "the cache has the type that --dtype gives"),
    ("unneeded", "lora-dtype=b?float16", "an adapter has the type that --dtype gives"),
    ("unneeded", r"max-logprobs=1?\d|20", "any request may ask for up to 20 alternatives"),
    ("unneeded", "trust-remote-code code-revision=",
     "no code from a checkpoint is ever run, and a model that needs its own is refused"),
    ("unneeded", "enable-auto-tool-choice tool-call-parser= tool-parser-plugin= enable-reasoning "
     "reasoning-parser= reasoning-parser-plugin= chat-template-content-format=",
     "the formats of messages, tool calls and reasoning are recognized from the chat template"),
    ("unneeded", "tokenizer-mode=auto|hf|slow|mistral|deepseek_v32|deepseek_v4 ignore-patterns+ "
     "config-format=auto|hf|mistral allow-deprecated-quantization "
     "load-format=auto|hf|mistral|(fast)?safetensors|instanttensor|runai_streamer",
     "aserve reads the checkpoint's config.json, tokenizer.json and safetensors, and nothing else"),
    ("unneeded", "safetensors-load-strategy= safetensors-prefetch-num-threads= use-tqdm-on-load "
     "safetensors-prefetch-block-size= model-loader-extra-config= release-weight-page-cache "
     "pt-load-map-location= shuffle-safetensors-files max-parallel-loading-workers= "
     "enable-ep-weight-filter",
     "each rank reads only its own part of the weights"),
    ("unneeded", "enable-chunked-prefill async-scheduling async-scheduling-depth= "
     "num-scheduler-steps= multi-step-stream-outputs disable-async-output-proc stream-interval=",
     "prefill is always chunked, the next step always queued, and each token sent at once"),
    ("unneeded", "max-num-scheduled-tokens= max-num-active-seqs= long-prefill-token-threshold= "
     "long-prefill-token-threshold-adaptive max-num-partial-prefills= max-long-partial-prefills= "
     "pp-microbatch-min-tokens= scheduler-reserve-full-isl watermark= prefill-schedule-interval= "
     "enable-prefill-hold prefill-hold-ttft-weight= prefill-hold-max-wait= performance-mode= "
     "cache-aware-admission-window= cache-aware-admission-threshold= scheduler-delay-factor=",
     "it tunes vLLM's scheduler, and aserve's takes --max-num-seqs and --max-num-batched-tokens"),
    ("unneeded", "swap-space= preemption-mode=", "a preempted request is computed again"),
    ("unneeded", "block-size= prefix-caching-hash-algo= prefix-cache-retention-interval= "
     "prefix-match-unit= enable-extensible-kv-cache disable-hybrid-kv-cache-manager "
     "kv-sharing-fast-prefill swa-bounded-replay use-v2-block-manager num-lookahead-slots= "
     "mamba-block-size= mamba-cache-mode= enable-mamba-shared-prefix-checkpoint use-replayssm "
     "replayssm-buffer-len=",
     "aserve lays out its cache by itself, and matches prefixes by their tokens"),
    ("unneeded", "mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-cache-philox-rounds= "
     "enable-mamba-cache-stochastic-rounding",
     "recurrent state is always kept in float32"),
    ("unneeded", "compilation-config= optimization-level= cudagraph-capture-sizes+ "
     "cuda-graph-sizes+ max-cudagraph-capture-size= max-seq-len-to-capture= "
     "max-context-len-to-capture=",
     "every step runs in a CUDA graph unless --enforce-eager, and --compile adds torch.compile"),
    ("unneeded", "attention-backend= attention-config= kernel-config= ir-op-priority= monokernel "
     "enable-flashinfer-autotune linear-backend= sparse-indexer-topk-backend= mamba-backend= "
     "mamba-ssu-algorithm= mamba-prefill-backend= gdn-prefill-backend= kda-prefill-backend= "
     "kda-decode-backend= disable-cascade-attn moe-backend=(?!(auto|triton|deep_gemm|mega)$).*",
     "aserve has its own kernels, and /status says which run"),
    ("unneeded", "guided-decoding-backend= guided-decoding-disable-fallback "
     "structured-outputs-config={backend,disable_fallback,reasoning_parser}",
     "llguidance always enforces formats, once the reasoning has ended"),
    ("unneeded", "ngram-prompt-lookup-max= ngram-prompt-lookup-min= "
     "speculative-draft-tensor-parallel-size= speculative-disable-by-batch-size= "
     "speculative-max-model-len= speculative-disable-mqa-scorer",
     "aserve decides as it runs which drafts pay"),
    ("unneeded", "distributed-executor-backend=mp|uni data-parallel-backend=mp master-addr= "
     "master-port= data-parallel-size-local= data-parallel-address= data-parallel-rpc-port= "
     "data-parallel-coordinator-startup-timeout-seconds= dp-sync-interval= "
     "disable-nccl-for-dp-synchronization enable-shm-tensor-arena",
     "aserve starts and connects all of its ranks by itself"),
    ("unneeded", "distributed-timeout-seconds= cpu-distributed-timeout-seconds= watchdog-config= "
     "all2all-timeout-seconds= enable-fault-tolerance fault-tolerance-config=",
     "ranks that fail, or stand still for --stall-timeout, are always replaced"),
    ("unneeded", "all2all-backend= enable-dbo ubatch-size= dbo-decode-token-threshold= "
     "dbo-prefill-token-threshold= dbo-schedule= enable-eplb eplb-config= num-redundant-experts= "
     "eplb-window-size= eplb-step-interval= eplb-log-balancedness expert-placement-strategy= "
     "enable-hc-sp enable-batch-sharded-sampling",
     "it changes only how vLLM's ranks divide and exchange their work"),
    ("unneeded", "decode-context-parallel-size= prefill-context-parallel-size= dcp-comm-backend= "
     "dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=",
     "replies are the same without context parallelism. For more cache, use --dp with --ep"),
    ("unneeded", "numa-bind numa-bind-nodes+ numa-bind-cpus+",
     "it changes only speed. To bind ranks, start them with mpiexec or srun"),
    ("unneeded", "enable-lora max-lora-rank= max-expert-lora-rank= max-cpu-loras= "
     "fully-sharded-loras lora-split-k-reduction= specialize-active-lora lora-extra-vocab-size= "
     "enable-lora-embedding-modules enable-mixed-moe-lora-format enable-moe-shared-loras "
     "enable-tower-connector-lora",
     "each adapter of --lora-modules is sized and sharded as it loads, or refused by name"),
    ("unneeded", "enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph "
     "sleep-preserve-parameter-names+ enable-cumem-allocator enable-nccl-comm-suspend",
     "a model can always sleep, and --enable-admin opens the routes for that"),
    ("unneeded", "mm-processor-cache-gb= mm-processor-cache-type= mm-hasher-algorithm= "
     "mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= disable-mm-preprocessor-cache "
     "mm-encoder-tp-mode= mm-encoder-attn-backend= skip-mm-profiling mm-tensor-ipc= "
     "mm-processor-device= mm-ipc-gpu-memory-gb= mm-device-do-normalize encoder-cache-size= "
     "disable-chunked-mm-input interleave-mm-strings enable-multimodal-encoder-data-parallel",
     "aserve decides where images are processed, encoded and cached, and keeps their order"),
    ("unneeded", "api-server-count= renderer-num-workers= tokenizer-pool-size= "
     "tokenizer-pool-type= tokenizer-pool-extra-config= "
     "disable-frontend-multiprocessing engine-use-ray h11-max-incomplete-event-size= "
     "h11-max-header-count= endpoint-plugin-stop-timeout= enable-flash-late-interaction",
     "it tunes vLLM's frontend, and aserve's sizes its own threads and limits"),
    ("unneeded", "enable-prompt-tokens-details enable-request-id-headers",
     "replies always have cached_tokens and X-Request-Id"),
    ("unneeded", "enable-offline-docs disable-fastapi-docs",
     "there is no Swagger page, and the API key guards /openapi.json"),
    ("unneeded", "root-path=", "every link is relative, so a proxy that strips the prefix will do"),
    ("unneeded", "disable-log-requests enable-log-requests enable-log-outputs enable-log-deltas "
     "max-log-len= disable-uvicorn-access-log disable-access-log-for-endpoints=",
     "the log has one line for each request, none for probes, and never a prompt or a reply"),
    ("unneeded", "uvicorn-log-level= log-config-file= logging-config= log-error-stack "
     "disable-log-stats aggregate-engine-logging enable-logging-iteration-details "
     "jit-monitor-mode= jit-monitor-verbose fail-on-environ-validation",
     "it is about vLLM's loggers. aserve's take --log-level and --log-format"),
    ("unneeded", "show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample= "
     "cudagraph-metrics enable-mfu-metrics custom-histogram-buckets= enable-server-load-tracking",
     "/metrics and /status always give all that aserve measures"),

    ("refused", "quantization=(?!fp8$).* quantization-config=",
     "use a checkpoint in FP8, NVFP4, MXFP4, AWQ or GPTQ, or --quantization fp8 on a plain one"),
    ("refused", "load-format= config-format= tokenizer-mode= hf-config-path= skip-tokenizer-init "
     "cohere-format= cohere-is-reasoning-model",
     "serve a checkpoint with config.json, tokenizer.json and safetensors files"),
    ("refused", "kv-cache-dtype=(?!(auto|fp8)$).* kv-cache-dtype-skip-layers+ calculate-kv-scales "
     "quantization-param-path= override-attention-dtype=",
     "--kv-cache-dtype fp8 keeps every layer in E4M3, with the checkpoint's scales"),
    ("refused", "kv-cache-memory-bytes= num-gpu-blocks-override=",
     "size the cache with --kv-cache-tokens or --gpu-memory-utilization"),
    ("refused", "cpu-offload-gb= cpu-offload-params+ offload-backend= offload-group-size= "
     "offload-num-in-group= offload-prefetch-step= offload-params+ kv-offloading-size= "
     "kv-offloading-backend= engram-config=",
     "nothing is offloaded to host memory. Use --tp, --pp, --quantization or --kv-cache-dtype"),
    ("refused", "kv-transfer-config= kv-events-config= ec-transfer-config= ec-events-config= "
     "ec-manager-config= max-num-inflight-kv-loads= max-async-kv-loads-per-step= mm-encoder-only "
     "enable-prompt-token-ids tokens-only enable-scale-out mm-tensor-refs-config=",
     "there are no separate prefill or encoder servers. Serve whole replicas with --dp"),
    ("refused", "nnodes= node-rank= headless headless-client-handshake-address= "
     "data-parallel-rank= data-parallel-start-rank= data-parallel-hybrid-lb "
     "data-parallel-external-lb data-parallel-multi-port-external-lb data-parallel-backend= "
     "data-parallel-supervisor-port= dp-supervisor-probe-interval-s= enable-elastic-ep "
     "dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= "
     "elastic-ep-max-dp-size= distributed-executor-backend=(?!(mpi|ray)$).*",
     "run one aserve for all hosts, with --hosts or --distributed-executor-backend ray"),
    ("refused", "device-ids=", "set CUDA_VISIBLE_DEVICES"),
    ("refused", "runner= convert= task= pooler-config= override-pooler-config= "
     "max-lora-cls-labels=",
     "a model's sentence-transformers files say how it embeds or reranks, and none classifies"),
    ("refused", "logits-processors+ logits-processor-pattern= io-processor-plugin= middleware= "
     "worker-cls= worker-extension-cls= scheduler-cls= model-class-overrides= additional-config= "
     "model-impl=(?!(auto|aserve|transformers)$).* tool-server= watermark-config= "
     "diffusion-config= checkpoint-prepare-on-startup",
     "aserve lacks this, and loads no plug-ins. Leave it out, or do that work in a proxy"),
    ("refused", "weight-transfer-config= model-share-config=",
     "with --enable-admin, /update_weights_from_disk replaces the weights"),
    ("refused", "max-logprobs= logprobs-mode= return-sampling-mask enable-return-routed-experts "
     "aux-output-config= use-fp64-gumbel enable-trace-replay",
     "replies have the model's raw logprobs with up to 20 alternatives, and no more. Leave it out"),
    ("refused", "masked-token-ids+", "give requests a logit_bias or allowed_token_ids"),
    ("refused", "disable-sliding-window", "set --max-model-len to the window's size"),
    ("refused", "enable-prompt-embeds enable-mm-embeds", "send text, token ids or images"),
    ("refused", "allowed-local-media-path=", "send images as data: URLs. No request reads a file"),
    ("refused", "media-io-kwargs= video-pruning-rate= video-pruning-method= default-mm-loras= "
     "trust-request-mm-kwargs mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= "
     "mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin= "
     "mm-encoder-fp8-scale-save-every-wrap",
     "aserve takes images, and no audio or video. --mm-processor-kwargs has their settings"),
    ("refused", "lora-target-modules+ lora-dtype= long-lora-scaling-factors+ enable-prompt-adapter "
     "prompt-adapters+ max-prompt-adapters= max-prompt-adapter-token=",
     "an adapter is plain LoRA, and applies whole, in the model's dtype. Leave it out"),
    ("refused", "scheduling-policy=", "requests are served in order of arrival. Leave it out"),
    ("refused", "max-num-queued-reqs= max-num-queued-tokens= max-tokenize-tokens=",
     "--max-waiting bounds the queue, and the limits on one request are fixed"),
    ("refused", "structured-outputs-config= guided-decoding-disable-any-whitespace "
     "guided-decoding-disable-additional-properties tool-strict-level=",
     "say it in each request's schema, or with `strict` on its tools"),
    ("refused", "trust-request-chat-template reasoning-config= reasoning-effort-map= "
     "anthropic-disabled-thinking-effort= response-role=",
     "give --chat-template or --default-chat-template-kwargs"),
    ("refused", "return-tokens-as-token-ids exclude-tools-when-tool-choice-none",
     "have each request say so, by return_tokens_as_token_ids or by sending no tools"),
    ("refused", "enable-tokenizer-info-endpoint fingerprint-mode= fingerprint-value= "
     "enable-per-request-metrics per-request-spec-decode-metrics=",
     "aserve does not report this. See /version, /status and /metrics"),
    ("refused", "otlp-traces-endpoint= collect-detailed-traces+ profiler-config= "
     "enable-layerwise-nvtx-tracing ray-workers-use-nsight",
     "--trace FILE writes the ranks' timelines"),
    ("refused", "uds= grpc grpc-port= sse-keep-alive-interval= allow-credentials allowed-methods+ "
     "allowed-headers+",
     "aserve has --host, --port and --allowed-origins. Do the rest in a proxy"),
)]
# fmt: on
