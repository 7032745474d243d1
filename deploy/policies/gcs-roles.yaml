# Custom roles: `gcloud iam roles create`, with one document as --file.
# Grant the first on the run's bucket, and the second on the exports' bucket.
title: reshard reader
includedPermissions: [storage.objects.get, storage.objects.list]
---
title: reshard writer
includedPermissions: [storage.objects.get, storage.objects.list, storage.objects.create, storage.objects.delete]
