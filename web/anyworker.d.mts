/**
 * Load Pyodide and anyworker in a worker. URLs, here and below, are relative to the page.
 * Under Node.js they are `file:` URLs, or paths relative to the working directory.
 */
export function load(options: LoadOptions): Promise<Python>;

export interface LoadOptions {
  /** The directory that contains `pyodide.mjs`. */
  pyodide: string | URL;
  /** Names in Pyodide's lock file, or URLs of wheels. Add anyworker's and cloudpickle's if it lacks them. */
  packages?: (string | URL)[];
  /** Your modules and data files: relative paths that are also their URLs, or an object of URLs by path. */
  files?: readonly string[] | Record<string, string | URL>;
  /** A copy of the wheel's `worker.mjs`, for a page whose policy forbids `blob:` workers. */
  workerUrl?: string | URL;
  /** The default store of every queue and bus, including those that a Python file declares. */
  store?: string;
  /** Their default token, for a manager. */
  token?: string;
}

export interface Python {
  /** A pool that runs the functions of a Python file: a path in `files`, or a URL. */
  pool(file: string | URL, options?: PoolOptions): Promise<Pool>;
  /** A StateWorker from a class in a Python file, or from the file's `queries` and `commands`. */
  stateWorker(file: string | URL, options?: StateWorkerOptions): Promise<StateWorker>;
  /** The queue of that name, by default "default". */
  queue(name?: string, options?: QueueOptions): Promise<Queue>;
  bus(options?: BusOptions): Promise<Bus>;
  /** Run the tasks and workflows of the queue that a Python file declares. Resolves once it is connected. */
  worker(file: string | URL, options?: WorkerOptions): Promise<QueueWorker>;
  /** End Pyodide and every worker now. Unfinished calls fail with `Terminated`. */
  terminate(): void;
}

export interface PoolOptions {
  workers?: number;
  /** The name of a function in the file. Each worker calls it before its first job. */
  initializer?: string;
  /** The arguments of `initializer`. */
  initargs?: unknown[];
  maxJobsPerWorker?: number;
  /** In seconds. */
  idleTimeout?: number;
}

export interface StateWorkerOptions {
  className?: string;
  /** For the class. */
  args?: unknown[];
  maxWorkers?: number;
  gracefulQueryCancellation?: boolean;
}

export interface Progress {
  done: number;
  total: number | null;
  message: string;
}

export interface CallOptions {
  /** Stops the work, and rejects the call with the signal's reason. */
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
}

export interface JobOptions extends CallOptions {
  /** Seconds from the job's own start. */
  timeout?: number;
  retries?: number;
  priority?: number;
  /** A newer job with this key rejects the older with `Superseded`. */
  key?: string | number;
}

export interface StreamOptions {
  /** With `false`, results arrive as they finish. */
  ordered?: boolean;
  /** With `true`, each value is `[index, result]`. */
  indexed?: boolean;
}

/** For `for await`. Leaving the loop, `return()` or an abort cancels the remaining work. */
export interface Stream<Value> extends AsyncIterableIterator<Value> {
  return(value?: unknown): Promise<IteratorResult<Value>>;
}

/** Stands for a value anywhere in a job's arguments. It is freed when it is garbage collected. */
export interface Shared {
  /** Free it now. Jobs that have been submitted keep the value. */
  free(): void;
}

export interface OwnsWorkers {
  /** As in Python, with the same field names. */
  stats(): Promise<Record<string, any>>;
  /** Refuse new calls, finish the others, and then end the workers. */
  close(): Promise<void>;
  /** End the workers now. Unfinished calls fail with `Terminated`. */
  terminate(): Promise<void>;
}

export interface Pool extends OwnsWorkers {
  /** Run the file's function of that name. The arguments are copied now. */
  submit<Result = any>(name: string, ...args: unknown[]): Promise<Result>;
  /** The function's result for each item, in order, or the first failure. */
  map<Result = any>(name: string, items: Iterable<unknown>): Promise<Result[]>;
  /** Like `map`, but it reads `items` only a little ahead of the consumer, so they may be endless. */
  stream<Result = any>(
    name: string,
    items: Iterable<unknown> | AsyncIterable<unknown>,
    options?: StreamOptions,
  ): Stream<Result>;
  /** Run the file's generator function of that name as one job. A slow consumer pauses it. */
  submitGenerator<Value = any>(name: string, ...args: unknown[]): Stream<Value>;
  /** Copy `value` now, and send it to each worker only once. */
  share(value: unknown): Promise<Shared>;
  /** The same pool, with these options for `submit`, `map`, `stream` and `submitGenerator`. */
  options(options: JobOptions): Pool;
  /** Start every worker now, instead of on demand. */
  start(): Promise<void>;
}

export interface StateWorker extends OwnsWorkers {
  /** Run the query or command of that name. */
  call<Result = any>(name: string, ...args: unknown[]): Promise<Result>;
  /** The same StateWorker, with these options for `call`. */
  options(options: CallOptions): StateWorker;
}

export interface StoreOptions {
  /** `indexeddb://name`, `memory://name`, or a manager's URL. The default is that of `load`, or else IndexedDB. */
  store?: string;
  /** For a manager. The default is that of `load`. */
  token?: string;
}

export interface QueueOptions extends StoreOptions {
  /** Seconds for which the jobs that this object adds are kept once completed or cancelled. It may be `Infinity`. */
  keep?: number;
  /** Default headers for each job. */
  headers?: Record<string, unknown>;
  maxBytes?: number;
  maxDepth?: number;
}

export interface AddOptions {
  /** If a job with this id is unfinished or completed, that job is the result, and nothing is added. */
  id?: string;
  /** In seconds. */
  delay?: number;
  priority?: number;
  attempts?: number;
  /** In seconds, for each attempt. */
  timeout?: number;
  /** Jobs with one key run one at a time, in the order in which they were added. */
  concurrencyKey?: string;
  headers?: Record<string, unknown>;
  /** If it is already aborted, nothing is added. A later abort has no effect. */
  signal?: AbortSignal;
}

export interface WaitOptions {
  /** Rejects the wait with the signal's reason, and leaves the job alone. */
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
}

export interface ListOptions {
  limit?: number;
  /** The id of the last job of the previous page. That job must still be in the listed state. */
  after?: string;
  type?: string;
  newestFirst?: boolean;
}

export type JobState = "delayed" | "waiting" | "running" | "completed" | "failed" | "cancelled";

/** A stored job, as it was when it was read. */
export interface Job<Result = any> {
  id: string;
  type: string;
  data: any;
  state: JobState;
  attempts: number;
  /** The error of each failed attempt. */
  errors: string[];
  progress: Progress | null;
  value: Result | null;
  priority: number;
  headers: Record<string, unknown>;
  concurrencyKey: string | null;
  parentId: string | null;
  createdAt: Date | null;
  dueAt: Date | null;
  startedAt: Date | null;
  finishedAt: Date | null;
  /** Its result. Rejects with `JobFailed` or `Cancelled`. */
  wait(options?: WaitOptions): Promise<Result>;
  /** Resolves to `false` if it has finished. */
  cancel(): Promise<boolean>;
  /** For a workflow's `wait_for_signal`. Resolves to `false` if it has finished. */
  sendSignal(name: string, value?: unknown): Promise<boolean>;
}

export interface Queue {
  readonly name: string;
  /** The store's URL. */
  readonly store: string;
  /** Resolves once the job is committed. For a task, `data` is an object of arguments by parameter name. */
  add<Result = any>(type: string, data?: unknown, options?: AddOptions): Promise<Job<Result>>;
  get<Result = any>(id: string): Promise<Job<Result> | null>;
  /** A page of the jobs in one state. */
  jobs(state: JobState, options?: ListOptions): Promise<Job[]>;
  counts(): Promise<Record<JobState, number>>;
  /** Resolves to `false` if the job is unknown or has finished. */
  cancel(id: string): Promise<boolean>;
  /** For a workflow's `wait_for_signal`. Resolves to `false` if the job is unknown or has finished. */
  sendSignal(id: string, name: string, value?: unknown): Promise<boolean>;
  /** Queue a failed or cancelled job again. Resolves to `false` for any other. */
  retry(id: string): Promise<boolean>;
  /** Delete a job in any state. Resolves to `false` if it is unknown. */
  remove(id: string): Promise<boolean>;
  /** Unfinished waits and later calls fail with `Closed`. The jobs stay in the store. */
  close(): Promise<void>;
}

export interface WorkerOptions {
  /** The maximum number of jobs that it runs at once. */
  concurrency?: number;
  /** The name of the queue, if the file has tasks on several. */
  queue?: string;
}

export interface QueueWorker {
  /** The file's queue. Its `add` checks a task's arguments, and applies the task's options. */
  readonly queue: Queue;
  /** Claim no more jobs. Those that still run after `grace` seconds are released to other workers. */
  stop(options?: { grace?: number }): Promise<void>;
  /** Resolves once it has stopped. */
  join(): Promise<void>;
}

export interface BusOptions extends StoreOptions {
  /** How many unread messages a subscription keeps. Beyond that the oldest are dropped. */
  buffer?: number;
}

export interface Message<Data = any> {
  channel: string;
  data: Data;
  /** Whether messages may have been lost just before this one. */
  afterGap: boolean;
}

export interface Bus {
  /** Resolves once the message is sent to the current subscribers. It is not retained. */
  publish(channel: string, data?: unknown): Promise<void>;
  /** Resolves once it is subscribed. Leaving the loop, `return()` or an abort unsubscribes. */
  subscribe<Data = any>(pattern: string, options?: { signal?: AbortSignal }): Promise<Stream<Message<Data>>>;
  /** Ends its subscriptions. */
  close(): Promise<void>;
}

/** An exception of Python's, or of anyworker's. Its `name` is that of its type, such as "ValueError". */
export class PythonError extends Error {
  constructor(name: string, message: string, traceback?: string);
  /** Where Python raised it. Empty for most errors of anyworker itself. */
  traceback: string;
}
