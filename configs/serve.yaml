defaults:
  - program
  - target: smollm2
  - drafter: dflash2
  - engine: default
  - _self_

out: .  # the server writes nothing here
device: auto  # auto, cpu, cuda or cuda:N

engine:
  max_len: null  # prompt and output together; null: 4096, or 8192 with images, or the target's limit if lower
  draft: auto  # auto takes whichever draft is fastest; chain or tree fixes the choice

server:
  host: 127.0.0.1  # 0.0.0.0 serves other machines too
  port: 8000  # 0: any free port
  api_key: ${oc.env:SPECDEC_API_KEY,null}  # the key that clients must send; null: none is asked for
  model_name: ${target.path}  # what clients give as `model`
  record: null  # a .jsonl file that gains each request and its response, for data.path= to train on; null: none
  max_body_bytes: 33554432  # the largest request
  max_images: 16  # the most images in a request
  max_pixels: 40000000  # in a request's images together; A4 at 600 dpi has 35 million
  max_image_requests: ${by_device:2,8}  # requests whose images are being read at once; the others queue
  max_queue: 256  # outputs that may wait, beyond engine.max_batch
  upload_seconds: 60  # for a request's body to arrive
  shutdown_seconds: 600  # for requests to finish after SIGTERM or Ctrl-C

hydra:
  help:
    header: "specdec serve: answer OpenAI's API over HTTP."
