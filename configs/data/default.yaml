path: null  # a prompt file, a PDF, an image, a folder or a data set's id; null: the prompts that ship with specdec
subset: null  # a data set's configuration
split: null  # a data set's split, such as test or train[:1000]; null: its only one
prompt_column: null  # the field that holds the prompt, or an item in it such as turns.0; null: found by its name
response_column: null  # the field that holds the response, for train.responses=given; null: found by its name
template: null  # text around each prompt, which stands in it as {prompt}, and any other field as {its_name}
chat_template_kwargs: {}  # variables of the target's chat template, such as enable_thinking; a row's own win
skip_bad_rows: false  # skip and count the rows that are broken or too long, and do not stop at the first
instruction: ${oc.select:target.instruction,''}  # the prompt that goes with each page; by default the target's
held_out: 32  # prompts or pages kept from training, for evaluation
held_out_documents: []  # the documents to keep from training, by name or pattern; []: specdec chooses
excluded_documents: []  # documents for neither training nor evaluation
train_documents: []  # of the other documents, the only ones to train on; []: all
max_train: ${by_device:400,null}  # the most prompts or pages to train on
variants: 0.0  # varied copies to add for each of those pages, such as 0.5 or 2
variant_kinds: [scan, crop, scale]  # what the copies are
workers: null  # processes that encode prompts; null: with a GPU up to 14 for pages and 2 for text, and none without
mix: {}  # several sources by name, each with a weight and its own path, subset, split, columns and template
self_made: false  # the target writes the prompts, as data=self has it
self_prompts: null  # how many it writes; null: as their file was begun with, or 500 on a CPU and 20000 on a GPU
self_seed: 0  # their seed; apart from `seed`, so that runs of several seeds share their prompts
self_file: null  # where they are kept; null: self_prompts.jsonl in `out`
topics: null  # a YAML file of what they are to be about; null: the topics that ship with specdec
