version: v2
lint:
  use:
    - STANDARD
  except:
    - SERVICE_SUFFIX # Services have the names of ps-lite's roles.
breaking:
  use:
    - FILE
