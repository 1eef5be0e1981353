# One image with kv, podkv, the webhook and the command line. From the top of the checkout:
#   docker build -f kubernetes/deploy/Dockerfile -t registry.example/autopilot:dev .
FROM golang:1.25 AS build
WORKDIR /src
COPY . .
ENV CGO_ENABLED=0 GOFLAGS="-trimpath -buildvcs=false"
RUN go build -o /out/ ./examples/kv ./cmd/autopilot
RUN go build -C kubernetes -o /out/ ./cmd/autopilot-webhook ./examples/podkv

FROM gcr.io/distroless/static:nonroot
COPY --from=build /out/ /
