version: v2
lint:
  use:
    - STANDARD
  except:
    - SERVICE_SUFFIX # Services have the names of ps-lite's roles.
    - RPC_REQUEST_RESPONSE_UNIQUE # RunCommand is one call, which servers and workers both answer.
breaking:
  use:
    - FILE
